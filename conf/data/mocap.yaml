# CMU's walks. The path is a folder of AMC files or mocap35.mat; without one they are downloaded.
dataset: mocap
path: null
part: fit
