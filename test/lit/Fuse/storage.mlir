// RUN: headwater-opt %s --fuse | headwater-opt | FileCheck %s

!half = !graph.array<bf16[1, n, 64]>
!full = !graph.array<f32[1, n, 64]>
!weight = !graph.array<bf16[1, 64, 64]>

// CHECK-LABEL: func @a_wider_value_is_computed_again
// CHECK:       plan.fusion "loop"(%arg0) {{.*}} -> !graph.array<bf16[1, n, 64]> {
// CHECK:       %[[PRODUCT:.*]] = plan.matmul
// CHECK:       plan.fusion "loop"(%arg0, %[[PRODUCT]])
// CHECK:       graph.tanh
func.func @a_wider_value_is_computed_again(%x: !half, %w: !weight) -> !full {
  %0 = graph.cast %x : <bf16[1, n, 64]> -> <f32[1, n, 64]>
  %1 = graph.tanh %0 : <f32[1, n, 64]>
  %2 = graph.cast %1 : <f32[1, n, 64]> -> <bf16[1, n, 64]>
  %3 = plan.matmul %2, %w : (!half, !weight) -> !full
  %4 = graph.mul %1, %3 : <f32[1, n, 64]>
  return %4 : !full
}

// CHECK-LABEL: func @a_residual_sum_is_stored
// CHECK:       %[[SUM:.*]]:2 = plan.fusion "loop"(%arg1, %arg0)
// CHECK:       %[[PRODUCT:.*]] = plan.matmul %[[SUM]]#1
// CHECK:       plan.fusion "loop"(%[[SUM]]#0, %[[PRODUCT]])
func.func @a_residual_sum_is_stored(%r: !full, %x: !half, %w: !weight) -> !full {
  %0 = graph.cast %x : <bf16[1, n, 64]> -> <f32[1, n, 64]>
  %1 = graph.add %r, %0 : <f32[1, n, 64]>
  %2 = graph.cast %1 : <f32[1, n, 64]> -> <bf16[1, n, 64]>
  %3 = plan.matmul %2, %w : (!half, !weight) -> !full
  %4 = graph.add %1, %3 : <f32[1, n, 64]>
  return %4 : !full
}

// CHECK-LABEL: func @a_mask_is_drawn_again
// CHECK:       graph.random_mask {{.*}} stream 7
// CHECK:       plan.matmul
// CHECK:       graph.random_mask {{.*}} stream 7
func.func @a_mask_is_drawn_again(%x: !half, %w: !weight) -> !half {
  %0 = graph.random_mask 0.1 stream 7 : <i1[1, n, 64]>
  %1 = graph.cast %0 : <i1[1, n, 64]> -> <bf16[1, n, 64]>
  %2 = graph.mul %x, %1 : <bf16[1, n, 64]>
  %3 = plan.matmul %2, %w : (!half, !weight) -> !half
  %4 = graph.mul %3, %1 : <bf16[1, n, 64]>
  return %4 : !half
}

// CHECK-LABEL: func @a_costly_scalar_is_computed_once
// CHECK:       %[[ROOT:.*]] = plan.fusion "loop"(%arg1)
// CHECK:       plan.fusion "loop"(%[[ROOT]], %arg0)
func.func @a_costly_scalar_is_computed_once(%x: !full, %s: !graph.array<f32[]>) -> !full {
  %0 = graph.sqrt %s : <f32[]>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[1, n, 64]>
  %2 = graph.mul %x, %1 : <f32[1, n, 64]>
  return %2 : !full
}

// CHECK-LABEL: func @a_cheap_scalar_needs_no_kernel
// CHECK-NEXT:  plan.fusion "loop"(%arg1, %arg0)
func.func @a_cheap_scalar_needs_no_kernel(%x: !full, %s: !graph.array<f32[]>) -> !full {
  %0 = graph.neg %s : <f32[]>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[1, n, 64]>
  %2 = graph.mul %x, %1 : <f32[1, n, 64]>
  return %2 : !full
}

// CHECK-LABEL: func @a_reshape_for_a_library_is_free
// CHECK-NEXT:  graph.reshape %arg0
// CHECK-NEXT:  plan.matmul
// CHECK-NEXT:  return
func.func @a_reshape_for_a_library_is_free(%x: !graph.array<bf16[n, 64]>, %w: !weight) -> !half {
  %0 = graph.reshape %x : <bf16[n, 64]> -> <bf16[1, n, 64]>
  %1 = plan.matmul %0, %w : (!half, !weight) -> !half
  return %1 : !half
}

// CHECK-LABEL: func @a_mask_is_stored_in_place_of_its_source
// CHECK:       plan.fusion "loop"(%arg0) {{.*}}i1[1, n, 64]
func.func @a_mask_is_stored_in_place_of_its_source(%x: !half, %w: !weight) -> !half {
  %0 = graph.neg %x : !half
  %1 = graph.less %x, %0 : !half
  %2 = graph.where %1, %0, %x : !half
  %3 = plan.matmul %2, %w : (!half, !weight) -> !half
  %4 = graph.neg %3 : !half
  %5 = graph.where %1, %4, %3 : !half
  return %5 : !half
}

// CHECK-LABEL: func @a_mask_is_computed_again_from_what_is_read_anyway
// CHECK-NOT:   plan.fusion {{.*}}i1[
// CHECK:       return
func.func @a_mask_is_computed_again_from_what_is_read_anyway(%x: !half, %w: !weight) -> !half {
  %0 = graph.neg %x : !half
  %1 = graph.less %x, %0 : !half
  %2 = graph.where %1, %0, %x : !half
  %3 = plan.matmul %2, %w : (!half, !weight) -> !half
  %4 = graph.neg %3 : !half
  %5 = graph.where %1, %4, %3 : !half
  %6 = graph.mul %5, %x : !half
  return %6 : !half
}

// CHECK-LABEL: func @a_sum_with_a_table_of_positions_is_stored
// CHECK:       %[[SUM:.*]]:2 = plan.fusion "loop"
// CHECK:       %[[PRODUCT:.*]] = plan.matmul %[[SUM]]#1
// CHECK:       plan.fusion "loop"(%[[SUM]]#0, %[[PRODUCT]])
!tokens = !graph.array<f32[n, 512, 256]>
!narrow = !graph.array<bf16[n, 512, 256]>
func.func @a_sum_with_a_table_of_positions_is_stored(%x: !tokens, %table: !graph.array<f32[512, 256]>, %w: !graph.array<bf16[n, 256, 256]>) -> !tokens {
  %0 = graph.broadcast %table [1, 2] : <f32[512, 256]> -> !tokens
  %1 = graph.add %x, %0 : !tokens
  %2 = graph.cast %1 : !tokens -> !narrow
  %3 = plan.matmul %2, %w : (!narrow, !graph.array<bf16[n, 256, 256]>) -> !tokens
  %4 = graph.add %1, %3 : !tokens
  return %4 : !tokens
}

// CHECK-LABEL: func @a_number_for_each_sample_is_drawn_once
// CHECK:       %[[DRAWN:.*]] = plan.fusion "loop"()
// CHECK:       graph.random_uniform
// CHECK:       plan.fusion "loop"({{.*}}%[[DRAWN]]
// CHECK-NOT:   graph.random_uniform
// CHECK:       return
func.func @a_number_for_each_sample_is_drawn_once(%x: !full) -> !full {
  %0 = graph.random_uniform stream 3 : <f32[n]>
  %1 = graph.broadcast %0 [1] : <f32[n]> -> !full
  %2 = graph.mul %x, %1 : !full
  return %2 : !full
}

// CHECK-LABEL: func @a_row_of_any_length_does_not_transpose_in_each_sweep
// CHECK:       plan.fusion "loop"
// CHECK:       graph.transpose
// CHECK:       plan.fusion "row"
// CHECK-NOT:   graph.transpose
// CHECK:       return
!square = !graph.array<f32[n, n]>
func.func @a_row_of_any_length_does_not_transpose_in_each_sweep(%x: !square, %y: !square) -> (!square, !graph.array<f32[n]>) {
  %0 = graph.transpose %x [1, 0] : !square -> !square
  %1 = graph.add %0, %y : !square
  %2 = graph.reduce sum %1 [1] : !square -> <f32[n]>
  return %1, %2 : !square, !graph.array<f32[n]>
}
