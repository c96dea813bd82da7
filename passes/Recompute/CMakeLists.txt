headwater_stage(
  Budget.cpp
  ChunkLoss.cpp
  Overhead.cpp
  Recompute.cpp
  Search.cpp
  Timeline.cpp
)
