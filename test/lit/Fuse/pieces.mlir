// RUN: headwater-opt %s --fuse --schedule --plan-memory | headwater-opt | FileCheck %s

!w = !graph.array<f32[8, 16]>
!merged = !graph.array<bf16[8, 32]>
!kernel = !graph.array<f32[4, 8, 3]>
!moved = !graph.array<bf16[4, 3, 8]>

// CHECK-LABEL: func @each_update_writes_its_share_of_a_merged_copy
// CHECK:       plan.fusion {{.*}}[#plan.state<"q">, #plan.state<"qk">]
// CHECK:         plan.place %{{.*}} at <0> strides [32, 1]
// CHECK:       plan.fusion {{.*}}[#plan.state<"k">, #plan.state<"qk">]
// CHECK:         plan.place %{{.*}} at <16> strides [32, 1]
// CHECK-NOT:   plan.fusion
func.func @each_update_writes_its_share_of_a_merged_copy(
    %q: !w {graph.name = "q", graph.role = "parameter"}, %k: !w {graph.name = "k", graph.role = "parameter"})
    -> (!w {graph.updates = "q"}, !w {graph.updates = "k"}, !merged {graph.updates = "qk"}) {
  %0 = graph.neg %q : !w
  %1 = graph.neg %k : !w
  %2 = graph.cast %0 : !w -> <bf16[8, 16]>
  %3 = graph.cast %1 : !w -> <bf16[8, 16]>
  %4 = graph.concat %2, %3 axis 1 : !graph.array<bf16[8, 16]>, !graph.array<bf16[8, 16]> -> !merged
  return %0, %1, %4 : !w, !w, !merged
}

// CHECK-LABEL: func @an_update_writes_its_transposed_copy
// CHECK:       plan.fusion {{.*}}[#plan.state<"w">, #plan.state<"last">]
// CHECK:         plan.place %{{.*}} at <0> strides [24, 1, 8]
// CHECK-NOT:   plan.fusion
func.func @an_update_writes_its_transposed_copy(%w: !kernel {graph.name = "w", graph.role = "parameter"})
    -> (!kernel {graph.updates = "w"}, !moved {graph.updates = "last"}) {
  %0 = graph.neg %w : !kernel
  %1 = graph.cast %0 : !kernel -> <bf16[4, 8, 3]>
  %2 = graph.transpose %1 [0, 2, 1] : <bf16[4, 8, 3]> -> !moved
  return %0, %2 : !kernel, !moved
}

// CHECK-LABEL: func @a_copy_that_no_update_computes_is_read_transposed
// CHECK-NOT:   plan.place
// CHECK:       graph.transpose
func.func @a_copy_that_no_update_computes_is_read_transposed(%w: !kernel {graph.name = "w", graph.role = "parameter"})
    -> (!moved {graph.updates = "last"}) {
  %0 = graph.cast %w : !kernel -> <bf16[4, 8, 3]>
  %1 = graph.transpose %0 [0, 2, 1] : <bf16[4, 8, 3]> -> !moved
  return %1 : !moved
}

!narrow = !graph.array<bf16[n, 8, 96]>

// CHECK-LABEL: func @narrow_pieces_are_computed_apart
// CHECK-COUNT-2: plan.place
// CHECK:       plan.join
func.func @narrow_pieces_are_computed_apart(%x: !narrow {graph.name = "x"}, %y: !narrow {graph.name = "y"})
    -> (!graph.array<bf16[n, 8, 192]> {graph.name = "z"}) {
  %0 = graph.mul %x, %x : !narrow
  %1 = graph.add %y, %y : !narrow
  %2 = graph.concat %0, %1 axis 2 : !narrow, !narrow -> <bf16[n, 8, 192]>
  return %2 : !graph.array<bf16[n, 8, 192]>
}
