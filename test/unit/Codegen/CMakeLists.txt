add_headwater_unittest(BackendTests
  AlignmentTest.cpp
  ConversionTest.cpp
  FailureTest.cpp
  LaneKernel.cpp
  MathTest.cpp

  LINK HeadwaterBackend fmt::fmt)
target_include_directories(BackendTests PRIVATE ${PROJECT_SOURCE_DIR}/lib)

add_headwater_unittest(ProgramTests ProgramTest.cpp LINK HeadwaterCompiler)
