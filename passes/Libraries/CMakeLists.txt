headwater_stage(
  CallConvolutions.cpp
  CallLibraries.cpp
  MatchGelu.cpp
  StridedView.cpp
)
