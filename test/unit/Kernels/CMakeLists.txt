add_headwater_unittest(KernelTests
  KernelTest.cpp
  LayoutTest.cpp
  PrimitiveTest.cpp
  StepTest.cpp

  LINK HeadwaterCompiler)
