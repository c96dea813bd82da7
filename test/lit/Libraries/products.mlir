// RUN: headwater-opt %s --call-libraries | FileCheck %s

!rows = !graph.array<f32[n, 4]>
!weight = !graph.array<f32[4, 4]>

// CHECK-LABEL: func @a_slice_and_a_transposed_weight_are_read_in_place
// CHECK-NEXT: plan.view %arg0 at <4> strides [{{.*}}, 12, 1]
// CHECK-NEXT: plan.view %arg1 at <0> strides [16, 1, 4]
// CHECK-NEXT: plan.matmul
func.func @a_slice_and_a_transposed_weight_are_read_in_place(%x: !graph.array<f32[n, 12]>, %w: !weight) -> !rows {
  %0 = graph.slice %x at [0, 4] step [1, 1] : <f32[n, 12]> -> <f32[n, 4]>
  %1 = graph.matmul "mk,nk->mn" %0, %w : <f32[n, 4]>, <f32[4, 4]> -> <f32[n, 4]>
  return %1 : !rows
}

// CHECK-LABEL: func @rows_with_two_strides_are_copied
// CHECK-NEXT: graph.slice
// CHECK-NOT: plan.view
func.func @rows_with_two_strides_are_copied(%x: !graph.array<f32[b, s, 4]>, %w: !weight) -> !graph.array<f32[b, s - 1, 4]> {
  %0 = graph.slice %x at [0, 0, 0] step [1, 1, 1] : <f32[b, s, 4]> -> <f32[b, s - 1, 4]>
  %1 = graph.matmul "bsk,kn->bsn" %0, %w : <f32[b, s - 1, 4]>, <f32[4, 4]> -> <f32[b, s - 1, 4]>
  return %1 : !graph.array<f32[b, s - 1, 4]>
}

// CHECK-LABEL: func @a_bias_joins_the_product
// CHECK: plan.matmul {{.*}} bias %arg2
// CHECK-NOT: graph.add
func.func @a_bias_joins_the_product(%x: !rows, %w: !weight, %bias: !graph.array<f32[4]>) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <f32[n, 4]>, <f32[4, 4]> -> <f32[n, 4]>
  %1 = graph.broadcast %bias [1] : <f32[4]> -> <f32[n, 4]>
  %2 = graph.add %0, %1 : <f32[n, 4]>
  return %2 : !rows
}

// CHECK-LABEL: func @a_term_for_each_row_is_no_bias
// CHECK-NOT: bias %
// CHECK: graph.add
func.func @a_term_for_each_row_is_no_bias(%x: !weight, %w: !weight, %term: !graph.array<f32[4]>) -> !weight {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <f32[4, 4]>, <f32[4, 4]> -> <f32[4, 4]>
  %1 = graph.broadcast %term [0] : <f32[4]> -> <f32[4, 4]>
  %2 = graph.add %0, %1 : <f32[4, 4]>
  return %2 : !weight
}

// CHECK-LABEL: func @a_sum_of_products_accumulates
// CHECK: plan.matmul
// CHECK: plan.matmul {{.*}} addend
// CHECK-NOT: graph.add
func.func @a_sum_of_products_accumulates(%x: !rows, %y: !rows, %w: !weight) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <f32[n, 4]>, <f32[4, 4]> -> <f32[n, 4]>
  %1 = graph.matmul "mk,kn->mn" %y, %w : <f32[n, 4]>, <f32[4, 4]> -> <f32[n, 4]>
  %2 = graph.add %0, %1 : <f32[n, 4]>
  return %2 : !rows
}

// CHECK-LABEL: func @no_library_multiplies_integers
// CHECK-NEXT: graph.matmul
func.func @no_library_multiplies_integers(%x: !graph.array<i64[4, 4]>) -> !graph.array<i64[4, 4]> {
  %0 = graph.matmul "mk,kn->mn" %x, %x : <i64[4, 4]>, <i64[4, 4]> -> <i64[4, 4]>
  return %0 : !graph.array<i64[4, 4]>
}

// CHECK-LABEL: func @a_narrow_result_moves_rather_than_a_wide_factor
// CHECK-NOT: graph.transpose
// CHECK: plan.matmul
// CHECK: graph.transpose {{.*}} -> <f32[3, n, 4]>
func.func @a_narrow_result_moves_rather_than_a_wide_factor(%x: !graph.array<f32[n, 3, 12]>, %w: !graph.array<f32[12, 4]>) -> !graph.array<f32[3, n, 4]> {
  %0 = graph.matmul "abk,kc->bac" %x, %w : <f32[n, 3, 12]>, <f32[12, 4]> -> <f32[3, n, 4]>
  return %0 : !graph.array<f32[3, n, 4]>
}

// CHECK-LABEL: func @the_narrow_factor_is_copied_and_only_once
// CHECK: graph.transpose %arg0
// CHECK-NOT: graph.transpose
// CHECK: return
func.func @the_narrow_factor_is_copied_and_only_once(%x: !graph.array<f32[n, 3, 4]>, %y: !graph.array<f32[3, n, 12]>, %z: !graph.array<f32[3, n, 12]>) -> (!graph.array<f32[4, 12]>, !graph.array<f32[4, 12]>) {
  %0 = graph.matmul "abm,bac->mc" %x, %y : <f32[n, 3, 4]>, <f32[3, n, 12]> -> <f32[4, 12]>
  %1 = graph.matmul "abm,bac->mc" %x, %z : <f32[n, 3, 4]>, <f32[3, n, 12]> -> <f32[4, 12]>
  return %0, %1 : !graph.array<f32[4, 12]>, !graph.array<f32[4, 12]>
}

// CHECK-LABEL: func @a_small_result_moves_rather_than_the_columns_of_a_factor
// CHECK-NOT:   graph.transpose
// CHECK:       plan.matmul
// CHECK:       graph.transpose {{.*}} -> <f32[8, 16, 4]>
func.func @a_small_result_moves_rather_than_the_columns_of_a_factor(%g: !graph.array<f32[4096, 8]>, %x: !graph.array<f32[4096, 4, 16]>) -> !graph.array<f32[8, 16, 4]> {
  %0 = graph.matmul "da,dcb->abc" %g, %x : <f32[4096, 8]>, <f32[4096, 4, 16]> -> <f32[8, 16, 4]>
  return %0 : !graph.array<f32[8, 16, 4]>
}

// CHECK-LABEL: @spelled_out
//       CHECK:   plan.matmul
//   CHECK-NOT:   graph.reduce
func.func @spelled_out(%x: !graph.array<f32[n, 20, 32]>, %y: !graph.array<f32[n, 24, 32]>) -> !graph.array<f32[n, 20, 24]> {
  %0 = graph.broadcast %x [0, 1, 3] : <f32[n, 20, 32]> -> <f32[n, 20, 24, 32]>
  %1 = graph.broadcast %y [0, 2, 3] : <f32[n, 24, 32]> -> <f32[n, 20, 24, 32]>
  %2 = graph.mul %0, %1 : <f32[n, 20, 24, 32]>
  %3 = graph.reduce sum %2 [3] : <f32[n, 20, 24, 32]> -> <f32[n, 20, 24]>
  return %3 : !graph.array<f32[n, 20, 24]>
}

// CHECK-LABEL: func @very_many_tiny_matrices_are_left_to_a_kernel
// CHECK-NOT:   plan.matmul
// CHECK:       graph.mul {{.*}} : <f32[n, 4096, 3, 5, 4]>
// CHECK-NEXT:  graph.reduce sum %{{.*}} [4]
// CHECK-NOT:   plan.matmul
func.func @very_many_tiny_matrices_are_left_to_a_kernel(%x: !graph.array<bf16[n, 4096, 3, 4]>, %y: !graph.array<bf16[n, 4096, 4, 5]>) -> !graph.array<bf16[n, 4096, 3, 5]> {
  %0 = graph.matmul "abce,abed->abcd" %x, %y : <bf16[n, 4096, 3, 4]>, <bf16[n, 4096, 4, 5]> -> <bf16[n, 4096, 3, 5]>
  return %0 : !graph.array<bf16[n, 4096, 3, 5]>
}
