headwater_compiler_sources(
  Arithmetic.cpp
  Bins.cpp
  Caches.cpp
  Elements.cpp
  Emit.cpp
  Index.cpp
  KernelBuilder.cpp
  Lanes.cpp
  Lines.cpp
  LoadAhead.cpp
  Loop.cpp
  Movement.cpp
  Parts.cpp
  Random.cpp
  Reads.cpp
  Rolls.cpp
  Row.cpp
  RowLayout.cpp
  RowsOnGpu.cpp
  Scatter.cpp
  Sweep.cpp
  Turn.cpp

  LINK MLIRArithDialect MLIRLLVMDialect MLIRMathDialect MLIRSCFDialect)
