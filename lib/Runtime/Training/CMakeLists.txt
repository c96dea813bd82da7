add_library(HeadwaterTraining STATIC
  Batching.cpp
  Checkpoint.cpp
  CLI11.cpp
  Dataset.cpp
  Evaluation.cpp
  Launch.cpp
  MpiChannel.cpp
  NonFinite.cpp
  Report.cpp
  Schedule.cpp
  StoreChannel.cpp
  Tool.cpp
  Train.cpp
  Weights.cpp)
target_link_libraries(HeadwaterTraining
  PUBLIC HeadwaterRuntime CLI11::CLI11
  PRIVATE absl::crc32c absl::strings ${CMAKE_DL_LIBS})

# CLI11's functions are compiled once, here, and not in each file that uses them.
target_compile_definitions(HeadwaterTraining PUBLIC CLI11_COMPILE)
set_source_files_properties(CLI11.cpp Tool.cpp PROPERTIES COMPILE_OPTIONS -O0)
