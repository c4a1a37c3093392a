cmake_minimum_required(VERSION 3.18)
project(truestep LANGUAGES CXX)

# Each pip install empties the top folder of the build. Objects in a subfolder last, and are compiled once.
add_subdirectory(native)
