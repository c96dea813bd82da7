// RUN: headwater-opt %s --skip-ignored-labels --simplify | FileCheck %s --check-prefixes=CHECK,EXACT
// RUN: headwater-opt %s --skip-ignored-labels=bucket --simplify | FileCheck %s --check-prefixes=CHECK,DEVICE

// CHECK-LABEL: func @projection_skips_rows_without_a_label
// CHECK: graph.read_extent %{{.*}} as <?labelled>
// CHECK: graph.matmul {{.*}} -> <f32[{{(1, )?}}?labelled, 9]>
func.func @projection_skips_rows_without_a_label(%x: !graph.array<f32[b, s, 4]>, %w: !graph.array<f32[4, 9]>, %y: !graph.array<i64[b, s]>) -> !graph.array<f32[b, s]> {
  %0 = graph.matmul "bsk,kn->bsn" %x, %w : <f32[b, s, 4]>, <f32[4, 9]> -> <f32[b, s, 9]>
  %1 = graph.cross_entropy %0, %y ignore -100 : <f32[b, s, 9]>, <i64[b, s]> -> <f32[b, s]>
  return %1 : !graph.array<f32[b, s]>
}

// CHECK-LABEL: func @mask_on_the_losses_counts_as_labels
// CHECK: graph.matmul {{.*}} -> <f32[?{{.*}}, 9]>
func.func @mask_on_the_losses_counts_as_labels(%x: !graph.array<f32[n, 4]>, %w: !graph.array<f32[4, 9]>, %y: !graph.array<i64[n]>, %m: !graph.array<i1[n]>) -> !graph.array<f32[n]> {
  %0 = graph.matmul "ak,kb->ab" %x, %w : <f32[n, 4]>, <f32[4, 9]> -> <f32[n, 9]>
  %1 = graph.cross_entropy %0, %y : <f32[n, 9]>, <i64[n]> -> <f32[n]>
  %2 = graph.cast %m : <i1[n]> -> <f32[n]>
  %3 = graph.mul %1, %2 : <f32[n]>
  return %3 : !graph.array<f32[n]>
}

// CHECK-LABEL: func @device_does_not_count_examples
// EXACT:      graph.read_extent
// DEVICE-NOT: graph.read_extent
func.func @device_does_not_count_examples(%x: !graph.array<f32[n, 4]>, %w: !graph.array<f32[4, 9]>, %y: !graph.array<i64[n]>) -> !graph.array<f32[n]> {
  %0 = graph.matmul "ak,kb->ab" %x, %w : <f32[n, 4]>, <f32[4, 9]> -> <f32[n, 9]>
  %1 = graph.cross_entropy %0, %y ignore -100 : <f32[n, 9]>, <i64[n]> -> <f32[n]>
  return %1 : !graph.array<f32[n]>
}

// CHECK-LABEL: func @logits_that_are_an_output_stay_whole
// CHECK-NOT: graph.read_extent
func.func @logits_that_are_an_output_stay_whole(%x: !graph.array<f32[b, s, 4]>, %w: !graph.array<f32[4, 9]>, %y: !graph.array<i64[b, s]>) -> (!graph.array<f32[b, s]>, !graph.array<f32[b, s, 9]>) {
  %0 = graph.matmul "bsk,kn->bsn" %x, %w : <f32[b, s, 4]>, <f32[4, 9]> -> <f32[b, s, 9]>
  %1 = graph.cross_entropy %0, %y ignore -100 : <f32[b, s, 9]>, <i64[b, s]> -> <f32[b, s]>
  return %1, %0 : !graph.array<f32[b, s]>, !graph.array<f32[b, s, 9]>
}

// CHECK-LABEL: func @labels_from_a_parameter_come_too_late
// CHECK-NOT: graph.read_extent
func.func @labels_from_a_parameter_come_too_late(%x: !graph.array<f32[b, s, 4]>, %w: !graph.array<f32[4, 9]>, %p: !graph.array<f32[b, s]> {graph.role = "parameter"}) -> !graph.array<f32[b, s]> {
  %0 = graph.matmul "bsk,kn->bsn" %x, %w : <f32[b, s, 4]>, <f32[4, 9]> -> <f32[b, s, 9]>
  %1 = graph.cast %p : <f32[b, s]> -> <i64[b, s]>
  %2 = graph.cross_entropy %0, %1 ignore -100 : <f32[b, s, 9]>, <i64[b, s]> -> <f32[b, s]>
  return %2 : !graph.array<f32[b, s]>
}

// CHECK-LABEL: func @rows_are_chosen_after_a_pool
// CHECK: graph.relu %arg0 : <f32[n, 4, 49]>
// EXACT: graph.gather {{.*}} -> <f32[?labelled, 4]>
func.func @rows_are_chosen_after_a_pool(%x: !graph.array<f32[n, 4, 49]>, %w: !graph.array<f32[4, 9]>, %y: !graph.array<i64[n]>) -> !graph.array<f32[n]> {
  %0 = graph.relu %x : <f32[n, 4, 49]>
  %1 = graph.reduce sum %0 [2] : <f32[n, 4, 49]> -> <f32[n, 4]>
  %2 = graph.matmul "ak,kb->ab" %1, %w : <f32[n, 4]>, <f32[4, 9]> -> <f32[n, 9]>
  %3 = graph.cross_entropy %2, %y ignore -100 : <f32[n, 9]>, <i64[n]> -> <f32[n]>
  return %3 : !graph.array<f32[n]>
}
