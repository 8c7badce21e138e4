# source environment.sh LIBRARIES: puts the Python and the ROS that prepare.sh made on the paths.
export VIRTUAL_ENV=$1/venv PATH=$1/venv/bin:$PATH
if [[ $FISHEYE_ROS = bundled-* ]]; then
  export AMENT_PREFIX_PATH=$VIRTUAL_ENV CMAKE_PREFIX_PATH=$VIRTUAL_ENV
  export LD_LIBRARY_PATH=$VIRTUAL_ENV/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export ROS_DISTRO=jazzy ROS_VERSION=2 ROS_PYTHON_VERSION=3
  export ROS_AUTOMATIC_DISCOVERY_RANGE=${ROS_AUTOMATIC_DISCOVERY_RANGE:-LOCALHOST}
else
  # The sourced `ros2` names its own interpreter, which must find our libraries too.
  PYTHONPATH=$(echo "$VIRTUAL_ENV"/lib/python3*/site-packages)${PYTHONPATH:+:$PYTHONPATH}
  export PYTHONPATH
fi
