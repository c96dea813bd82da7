headwater_stage(
  AddAdapters.cpp
  LossTerms.cpp
  SelectLoss.cpp
  ShareCounts.cpp
  WeighLoss.cpp
)
