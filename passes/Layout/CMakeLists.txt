headwater_stage(
  Channels.cpp
  ChannelsLast.cpp
  FoldNorms.cpp
  MultiplyPatches.cpp
  PadConvolutions.cpp
  Transposes.cpp
)
