headwater_stage(
  AddAdapters.cpp
  BatchFlow.cpp
  LossTerms.cpp
  SelectLoss.cpp
  ShareCounts.cpp
  WeighLoss.cpp
)
