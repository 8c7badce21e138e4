# Merge into your Nav2 parameters, and replace `classroom` and `base_link`: docs/guides/nav2.md.
# `people_layer` erases itself at each update, so it must not share a laser's layer.
local_costmap:
  local_costmap:
    ros__parameters:
      plugins: ["voxel_layer", "people_layer", "inflation_layer"]
      people_layer:
        plugin: "nav2_costmap_2d::ObstacleLayer"
        combination_method: 2  # only raises costs, and leaves unknown space unknown
        observation_sources: people clearing
        people:
          topic: /classroom/people_cloud
          data_type: PointCloud2
          sensor_frame: base_link  # the layer ignores a sensor that is outside the costmap
          marking: true
          clearing: false
          max_obstacle_height: 2.0
          obstacle_max_range: 10.0
          expected_update_rate: 3.0  # seconds without a cloud, after which Nav2 stops the robot
        clearing:
          topic: /classroom/clearing_cloud
          data_type: PointCloud2
          sensor_frame: base_link
          marking: false
          clearing: true
          min_obstacle_height: -10000.0  # any tilt of `odom` moves such distant points
          max_obstacle_height: 10000.0
          raytrace_max_range: 12.0  # obstacle_max_range, plus the robot's travel between updates

global_costmap:
  global_costmap:
    ros__parameters:
      plugins: ["static_layer", "obstacle_layer", "people_layer", "inflation_layer"]
      people_layer:  # the same again, since ROS parameter files have no YAML aliases
        plugin: "nav2_costmap_2d::ObstacleLayer"
        combination_method: 2
        observation_sources: people clearing
        people:
          topic: /classroom/people_cloud
          data_type: PointCloud2
          sensor_frame: base_link
          marking: true
          clearing: false
          max_obstacle_height: 2.0
          obstacle_max_range: 10.0
          expected_update_rate: 3.0
        clearing:
          topic: /classroom/clearing_cloud
          data_type: PointCloud2
          sensor_frame: base_link
          marking: false
          clearing: true
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          raytrace_max_range: 12.0
