name: torchsde
