// RUN: headwater-opt %s --simplify | FileCheck %s

!tokens = !graph.array<f32[b, s, 4]>
!weight = !graph.array<f32[4, 4]>

// CHECK-LABEL: func @a_product_absorbs_a_transpose
// CHECK-NEXT: graph.matmul "abd,cd->abc" %arg0, %arg1
func.func @a_product_absorbs_a_transpose(%x: !tokens, %w: !weight) -> !tokens {
  %0 = graph.transpose %w [1, 0] : <f32[4, 4]> -> <f32[4, 4]>
  %1 = graph.matmul "bsk,kn->bsn" %x, %0 : <f32[b, s, 4]>, <f32[4, 4]> -> <f32[b, s, 4]>
  return %1 : !tokens
}

// CHECK-LABEL: func @a_product_absorbs_a_broadcast
// CHECK-NEXT: graph.matmul "abd,dc->abc" %arg0, %arg1
func.func @a_product_absorbs_a_broadcast(%x: !tokens, %w: !weight) -> !tokens {
  %0 = graph.broadcast %w [1, 2] : <f32[4, 4]> -> <f32[b, 4, 4]>
  %1 = graph.matmul "bsk,bkn->bsn" %x, %0 : <f32[b, s, 4]>, <f32[b, 4, 4]> -> <f32[b, s, 4]>
  return %1 : !tokens
}

// CHECK-LABEL: func @a_linear_layer_needs_no_flattening
// CHECK-NOT: graph.reshape
// CHECK: graph.add {{.*}} : <f32[b, s, 4]>
// CHECK-NOT: graph.reshape
func.func @a_linear_layer_needs_no_flattening(%x: !tokens, %w: !weight, %bias: !graph.array<f32[4]>) -> !tokens {
  %0 = graph.reshape %x : <f32[b, s, 4]> -> <f32[b * s, 4]>
  %1 = graph.matmul "mk,kn->mn" %0, %w : <f32[b * s, 4]>, <f32[4, 4]> -> <f32[b * s, 4]>
  %2 = graph.broadcast %bias [1] : <f32[4]> -> <f32[b * s, 4]>
  %3 = graph.add %1, %2 : <f32[b * s, 4]>
  %4 = graph.reshape %3 : <f32[b * s, 4]> -> <f32[b, s, 4]>
  return %4 : !tokens
}

// CHECK-LABEL: func @flattening_of_summed_axes_stays
// CHECK-NEXT: graph.reshape
// CHECK-NEXT: graph.matmul
func.func @flattening_of_summed_axes_stays(%x: !graph.array<f32[b, 2, 2]>, %w: !weight) -> !graph.array<f32[b, 4]> {
  %0 = graph.reshape %x : <f32[b, 2, 2]> -> <f32[b, 4]>
  %1 = graph.matmul "mk,kn->mn" %0, %w : <f32[b, 4]>, <f32[4, 4]> -> <f32[b, 4]>
  return %1 : !graph.array<f32[b, 4]>
}

// CHECK-LABEL: func @rows_are_unflattened_while_heads_stay_merged
// CHECK-NEXT: graph.reshape %arg0 : <f32[b, s, 2, 2]> -> <f32[b, s, 4]>
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.reduce sum {{.*}} [0, 1]
// CHECK-NEXT: return
func.func @rows_are_unflattened_while_heads_stay_merged(%x: !graph.array<f32[b, s, 2, 2]>, %w: !weight) -> !graph.array<f32[4]> {
  %0 = graph.reshape %x : <f32[b, s, 2, 2]> -> <f32[b * s, 4]>
  %1 = graph.matmul "mk,kn->mn" %0, %w : <f32[b * s, 4]>, <f32[4, 4]> -> <f32[b * s, 4]>
  %2 = graph.reduce sum %1 [0] : <f32[b * s, 4]> -> <f32[4]>
  return %2 : !graph.array<f32[4]>
}

// A mixture of experts picks matrices from a transposed stack.
// CHECK-LABEL: @absorbs_a_transpose_through_a_gather
//       CHECK:   %[[PICKED:.*]] = graph.gather check %arg1
//   CHECK-NOT:   graph.transpose
//       CHECK:   graph.matmul "abd,acd->abc" %arg0, %[[PICKED]]
func.func @absorbs_a_transpose_through_a_gather(%x: !graph.array<f32[n, 3, 8]>, %w: !graph.array<f32[4, 6, 8]>, %i: !graph.array<i64[n]>) -> !graph.array<f32[n, 3, 6]> {
  %0 = graph.transpose %w [0, 2, 1] : <f32[4, 6, 8]> -> <f32[4, 8, 6]>
  %1 = graph.gather check %0 [-1, 1, 2] at %i [0] : <f32[4, 8, 6]>, !graph.array<i64[n]> -> <f32[n, 8, 6]>
  %2 = graph.matmul "abd,adc->abc" %x, %1 : <f32[n, 3, 8]>, <f32[n, 8, 6]> -> <f32[n, 3, 6]>
  return %2 : !graph.array<f32[n, 3, 6]>
}
