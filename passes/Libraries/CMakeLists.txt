headwater_stage(
  CallConvolutions.cpp
  CallLibraries.cpp
  MatchGelu.cpp
  SplitQueries.cpp
  StridedView.cpp
)
