headwater_ptx(TestKernels.cu TestProgram.cpp)
add_headwater_unittest(RuntimeTests
  AttentionDropoutTest.cpp
  AttentionTest.cpp
  ConvolutionTest.cpp
  DiskCacheTest.cpp
  LibraryCalls.cpp
  MatmulTest.cpp
  PlacementTest.cpp
  ProgramTest.cpp
  ReferenceAttentionTest.cpp
  SessionTest.cpp
  TestProgram.cpp
  LINK HeadwaterReference)
