# @package _global_
# A 45 g quadrotor, for scripts/drone.py: rigid-body kinematics and the thrust of its four motors. Nothing is known of
# the body rates w.
horizon: 50
physics:
  definitions:
    thrust: 3.72e-8*(m1**2 + m2**2 + m3**2 + m4**2)/0.045
  equations:
    x: vx
    y: vy
    z: vz
    qx: (qw*wx + qy*wz - qz*wy)/2
    qy: (qw*wy + qz*wx - qx*wz)/2
    qz: (qw*wz + qx*wy - qy*wx)/2
    qw: -(qx*wx + qy*wy + qz*wz)/2
    vx: 2*(qx*qz + qw*qy)*thrust
    vy: 2*(qy*qz - qw*qx)*thrust
    vz: (1 - 2*(qx**2 + qy**2))*thrust - 9.81
