# A simulated room of 11.0 x 8.6 m.
version: 1
name: classroom
rate: 2.0
capacity: 15
zones:
  front: {floor: [[1.5, 2.2], [9.6, 2.2], [9.6, 4.0], [1.5, 4.0]]}
  middle: {floor: [[1.5, 4.0], [9.6, 4.0], [9.6, 6.0], [1.5, 6.0]]}
  back: {floor: [[1.5, 6.0], [9.6, 6.0], [9.6, 8.0], [1.5, 8.0]], capacity: 4}
lines:
  door: {floor: [[0.0, 2.8], [2.4, 0.0]]}
# The recordings feed the demo's own history, for the dashboard's charts and `fisheye report`.
recordings_as_live: true
history: {path: ~/.cache/fisheye_perception/demo.history.sqlite, days: 7, lowered_from: 90}
cameras:
  camera_1:
    source: camera_1.mp4
    lens:
      size: [1024, 1024]
      centre: [516.1, 515.5]
      focal: [325.8, 325.8]
      distortion: [-0.012]
    pose:
      position: [3.68, 6.02, 2.92]
      yaw: 86.6
      pitch: -2.1
      roll: -1.9
  camera_2:
    source: camera_2.mp4
    lens:
      size: [1024, 1024]
      centre: [518.6, 518.5]
      focal: [326.6, 326.6]
      distortion: [-0.013]
    pose:
      position: [7.37, 6.02, 2.92]
      yaw: 134.4
      pitch: 1.0
      roll: 1.4
  camera_3:
    source: camera_3.mp4
    lens:
      size: [1024, 1024]
      centre: [515.7, 518.9]
      focal: [331.7, 331.7]
      distortion: [-0.019]
    pose:
      position: [5.52, 3.15, 2.92]
      yaw: 149.9
      pitch: 2.5
      roll: 2.6
