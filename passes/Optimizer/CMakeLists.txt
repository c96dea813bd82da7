headwater_stage(
  AccumulateGradients.cpp
  AddOptimizer.cpp
  CompactGradients.cpp
  KeepWorkingCopies.cpp
)
