// RUN: headwater-opt %s --upstream-stage=device=cuda --precision-stage=device=cuda | FileCheck %s --check-prefix=GPU
// RUN: headwater-opt %s --upstream-stage=device=cpu --precision-stage=device=cpu | FileCheck %s --check-prefix=CPU

// No precision is asked for, so each attention keeps its type.
// GPU:      graph.attention %arg0, %arg0, %arg0
// GPU-NOT:  graph.attention
// GPU:      graph.softmax {{.*}} <f32[
// CPU-NOT:  graph.attention

!half = !graph.array<f16[b, s, 2, 8]>
!single = !graph.array<f32[b, s, 2, 8]>
!sums = !graph.array<f32[b, 2, s]>

func.func @main(%x: !half {graph.name = "x", graph.role = "input"}, %y: !single {graph.name = "y", graph.role = "input"})
    -> (!half {graph.name = "a"}, !single {graph.name = "b"}) {
  %0:2 = graph.attention %x, %x, %x {scale = 1.0} : (!half, !half, !half) -> (!half, !sums)
  %1:2 = graph.attention %y, %y, %y {scale = 1.0} : (!single, !single, !single) -> (!single, !sums)
  return %0#0, %1#0 : !half, !single
}
