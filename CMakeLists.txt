cmake_minimum_required(VERSION 3.16)
project(fisheye_perception)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB interfaces RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS msg/*.msg srv/*.srv)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES geometry_msgs std_msgs)

# rosidl installs the Python package, and on Jazzy a second ament_python_install_package would fail.
# So our modules are added to that package. Its empty __init__.py is replaced at the source, since
# which of the two is installed last depends on the ROS release.
configure_file(${PROJECT_NAME}/__init__.py rosidl_generator_py/${PROJECT_NAME}/__init__.py COPYONLY)
ament_get_python_install_dir(python_dir)
install(DIRECTORY ${PROJECT_NAME}/ DESTINATION ${python_dir}/${PROJECT_NAME}
  PATTERN "__pycache__" EXCLUDE
  PATTERN "*.pyc" EXCLUDE)

install(DIRECTORY config demo launch DESTINATION share/${PROJECT_NAME} PATTERN "__pycache__" EXCLUDE)
install(PROGRAMS scripts/fisheye DESTINATION bin)
file(GLOB nodes CONFIGURE_DEPENDS scripts/*)
list(FILTER nodes EXCLUDE REGEX "/fisheye$")
install(PROGRAMS ${nodes} DESTINATION lib/${PROJECT_NAME})

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(tests test TIMEOUT 1200)
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
