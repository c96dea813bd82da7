// RUN: headwater-opt %s --fuse | headwater-opt | FileCheck %s

!table = !graph.array<f32[5000, 8]>
!updates = !graph.array<f32[n, 8]>
!index = !graph.array<i64[n]>
!vector = !graph.array<f32[n]>

// CHECK-LABEL: func @a_scatter_adds_into_another_gradient
// CHECK:       %[[OTHER:.*]] = plan.fusion "loop"(%arg0)
// CHECK:       %[[SUM:.*]] = plan.fusion "scatter"(%[[OTHER]], %arg1, %arg2) {ties = array<i64: 0>}
// CHECK:       return %[[SUM]]
func.func @a_scatter_adds_into_another_gradient(%x: !table, %u: !updates, %i: !index) -> !table {
  %0 = graph.constant dense<0.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[5000, 8]>
  %2 = graph.scatter check %1 [-1, 1] at %i [0] add %u : <f32[5000, 8]>, <f32[n, 8]>, !index
  %3 = graph.exp %x : <f32[5000, 8]>
  %4 = graph.add %2, %3 : <f32[5000, 8]>
  return %4 : !table
}

// CHECK-LABEL: func @a_scatter_copies_what_it_may_not_overwrite
// CHECK-NEXT:  %[[COPY:.*]] = plan.fusion "loop"(%arg0)
// CHECK:       plan.fusion "scatter"(%[[COPY]],
func.func @a_scatter_copies_what_it_may_not_overwrite(%x: !table, %u: !updates, %i: !index) -> !table {
  %0 = graph.scatter check %x [-1, 1] at %i [0] add %u : <f32[5000, 8]>, <f32[n, 8]>, !index
  return %0 : !table
}

// CHECK-LABEL: func @a_crowded_scatter_gets_copies_of_its_table
// CHECK:       plan.fusion "scatter"{{.*}} -> !graph.array<f32[64, 2]>
func.func @a_crowded_scatter_gets_copies_of_its_table(%x: !graph.array<f32[2]>, %u: !graph.array<f32[n, n]>, %i: !graph.array<i64[n, n]>) -> !graph.array<f32[2]> {
  %0 = graph.scatter check %x [-1] at %i [0, 1] add %u : <f32[2]>, <f32[n, n]>, !graph.array<i64[n, n]>
  return %0 : !graph.array<f32[2]>
}

!bins = !graph.array<bf16[n, n, 64]>

// CHECK-LABEL: func @short_rows_are_scattered_without_zeros_or_a_wider_copy
// CHECK-NEXT:  %[[INDEX:.*]] = plan.fusion "loop"(%arg1) : {{.*}} -> !graph.array<i16[n, n]>
// CHECK:       %[[SUM:.*]] = plan.fusion "bins"(%arg0, %[[INDEX]]) : {{.*}} -> !graph.array<bf16[n, n, 64]>
// CHECK:       return %[[SUM]]
func.func @short_rows_are_scattered_without_zeros_or_a_wider_copy(%u: !graph.array<bf16[n, n, n]>, %i: !graph.array<i64[n, n]>) -> !bins {
  %0 = graph.constant dense<0.0> : tensor<bf16>
  %1 = graph.broadcast %0 [] : <bf16[]> -> !bins
  %2 = graph.scatter check %1 [0, 1, -1] at %i [1, 2] add %u : !bins, <bf16[n, n, n]>, !graph.array<i64[n, n]>
  return %2 : !bins
}

// CHECK-LABEL: func @adjacent_elements_are_reduced_first
// CHECK-NEXT:  plan.fusion "row" over [128, 49]
// CHECK:       graph.reduce sum {{.*}} [0] : <f32[8, 16]>
func.func @adjacent_elements_are_reduced_first(%x: !graph.array<f32[8, 16, 7, 7]>) -> !graph.array<f32[16]> {
  %0 = graph.reduce sum %x [0, 2, 3] : <f32[8, 16, 7, 7]> -> <f32[16]>
  return %0 : !graph.array<f32[16]>
}

// CHECK-LABEL: func @a_constant_divisor_becomes_a_factor
// CHECK-NOT:   graph.div
// CHECK:       graph.mul
func.func @a_constant_divisor_becomes_a_factor(%x: !vector) -> !vector {
  %0 = graph.constant dense<49.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[n]>
  %2 = graph.div %x, %1 : <f32[n]>
  return %2 : !vector
}

// CHECK-LABEL: func @a_quotient_that_is_rounded_stays_exact
// CHECK:       graph.div
func.func @a_quotient_that_is_rounded_stays_exact(%x: !vector) -> !vector {
  %0 = graph.constant dense<49.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[n]>
  %2 = graph.div %x, %1 : <f32[n]>
  %3 = graph.floor %2 : <f32[n]>
  return %3 : !vector
}

// CHECK-LABEL: func @a_quotient_that_is_compared_stays_exact
// CHECK:       graph.div
func.func @a_quotient_that_is_compared_stays_exact(%x: !vector) -> !graph.array<i1[n]> {
  %0 = graph.constant dense<49.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[n]>
  %2 = graph.div %x, %1 : <f32[n]>
  %3 = graph.less %2, %1 : <f32[n]>
  return %3 : !graph.array<i1[n]>
}

// CHECK-LABEL: func @a_quotient_need_not_be_exact_to_be_finite
// CHECK-NOT:   graph.div
// CHECK:       graph.mul
func.func @a_quotient_need_not_be_exact_to_be_finite(%x: !vector) -> !graph.array<i1[n]> {
  %0 = graph.constant dense<49.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> <f32[n]>
  %2 = graph.div %x, %1 : <f32[n]>
  %3 = graph.constant dense<0x7F800000> : tensor<f32>
  %4 = graph.broadcast %3 [] : <f32[]> -> <f32[n]>
  %5 = graph.less %2, %4 : <f32[n]>
  return %5 : !graph.array<i1[n]>
}

// CHECK-LABEL: func @rows_of_an_odd_width_are_summed_eight_at_a_time
// CHECK-NEXT:  plan.fusion "row" over [8 * n, 57624]
func.func @rows_of_an_odd_width_are_summed_eight_at_a_time(%x: !graph.array<bf16[64 * n, 7203]>) -> !graph.array<bf16[7203]> {
  %0 = graph.reduce sum %x [0] : <bf16[64 * n, 7203]> -> <bf16[7203]>
  return %0 : !graph.array<bf16[7203]>
}

// CHECK-LABEL: func @what_all_samples_share_is_computed_once
// CHECK:       graph.add {{.*}} : <f32[4, 49]>
// CHECK:       plan.fusion "loop"
// CHECK:       graph.broadcast {{.*}} [1] : <f32[196]> -> <f32[n, 196]>
func.func @what_all_samples_share_is_computed_once(%bias: !graph.array<f32[49]>, %masks: !graph.array<f32[4, 49]>) -> !graph.array<f32[4 * n, 49]> {
  %0 = graph.broadcast %masks [1, 2] : <f32[4, 49]> -> <f32[n, 4, 49]>
  %1 = graph.reshape %0 : <f32[n, 4, 49]> -> <f32[4 * n, 49]>
  %2 = graph.broadcast %bias [1] : <f32[49]> -> <f32[4 * n, 49]>
  %3 = graph.add %1, %2 : <f32[4 * n, 49]>
  return %3 : !graph.array<f32[4 * n, 49]>
}

// CHECK-LABEL: func @a_scatter_at_known_indices_becomes_a_gather
// CHECK:       graph.constant dense<{{\[}}[0, 3], [1, -1], [2, 4]]>
// CHECK-NOT:   graph.scatter
// CHECK:       graph.gather skip
// CHECK-NOT:   graph.scatter
// CHECK:       return
func.func @a_scatter_at_known_indices_becomes_a_gather(%x: !graph.array<f32[3, n]>, %u: !graph.array<f32[5, n]>) -> !graph.array<f32[3, n]> {
  %0 = graph.constant dense<[0, 1, 2, 0, 2]> : tensor<5xi64>
  %1 = graph.scatter check %x [-1, 1] at %0 [0] add %u : <f32[3, n]>, <f32[5, n]>, !graph.array<i64[5]>
  return %1 : !graph.array<f32[3, n]>
}

// CHECK-LABEL: func @only_a_known_index_in_range_loses_its_check
// CHECK:       graph.gather skip
// CHECK:       graph.gather check
func.func @only_a_known_index_in_range_loses_its_check(%x: !graph.array<f32[3, n]>) -> (!graph.array<f32[2, n]>, !graph.array<f32[3, n]>) {
  %0 = graph.constant dense<[2, 0]> : tensor<2xi64>
  %1 = graph.gather check %x [-1, 1] at %0 [0] : <f32[3, n]>, !graph.array<i64[2]> -> <f32[2, n]>
  %2 = graph.constant dense<[2, 0, 3]> : tensor<3xi64>
  %3 = graph.gather check %x [-1, 1] at %2 [0] : <f32[3, n]>, !graph.array<i64[3]> -> <f32[3, n]>
  return %1, %3 : !graph.array<f32[2, n]>, !graph.array<f32[3, n]>
}
