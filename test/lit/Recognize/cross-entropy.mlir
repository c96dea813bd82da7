// RUN: headwater-opt %s --simplify --recognize-cross-entropy | FileCheck %s

!x = !graph.array<f32[n, 5]>
!row = !graph.array<f32[n]>
!labels = !graph.array<i64[n]>

// CHECK-LABEL: func @a_softmax_with_its_shift
// CHECK-NEXT: graph.softmax %arg0 axis 1 :
// CHECK-NEXT: return
func.func @a_softmax_with_its_shift(%x: !x) -> !x {
  %max = graph.reduce max %x [1] : !x -> !row
  %maxes = graph.broadcast %max [0] : !row -> !x
  %shifted = graph.sub %x, %maxes : !x
  %exp = graph.exp %shifted : !x
  %sum = graph.reduce sum %exp [1] : !x -> !row
  %sums = graph.broadcast %sum [0] : !row -> !x
  %p = graph.div %exp, %sums : !x
  return %p : !x
}

// CHECK-LABEL: func @a_shift_along_another_axis_stays
// CHECK: graph.sub
// CHECK-NEXT: graph.softmax
func.func @a_shift_along_another_axis_stays(%x: !x) -> !x {
  %max = graph.reduce max %x [0] : !x -> <f32[5]>
  %maxes = graph.broadcast %max [1] : <f32[5]> -> !x
  %shifted = graph.sub %x, %maxes : !x
  %p = graph.softmax %shifted axis 1 : !x
  return %p : !x
}

// CHECK-LABEL: func @a_likelihood_of_flattened_rows_with_some_ignored
// CHECK-NOT: graph.softmax
// CHECK: graph.cross_entropy %arg0, %{{.*}} ignore -100
func.func @a_likelihood_of_flattened_rows_with_some_ignored(
    %x: !graph.array<f32[b, s, 5]>, %labels: !graph.array<i64[b * s]>,
    %counted: !graph.array<i1[b * s]>) -> !graph.array<f32[b * s]> {
  %p = graph.softmax %x axis 2 : <f32[b, s, 5]>
  %log = graph.log %p : <f32[b, s, 5]>
  %flat = graph.reshape %log : <f32[b, s, 5]> -> <f32[b * s, 5]>
  %chosen = graph.gather check %flat [0, -1] at %labels [0] : <f32[b * s, 5]>, !graph.array<i64[b * s]> -> <f32[b * s]>
  %loss = graph.neg %chosen : <f32[b * s]>
  %zero = graph.constant dense<0.0> : tensor<f32>
  %zeros = graph.broadcast %zero [] : <f32[]> -> <f32[b * s]>
  %kept = graph.where %counted, %loss, %zeros : <f32[b * s]>
  return %kept : !graph.array<f32[b * s]>
}

// CHECK-LABEL: func @rows_that_are_indexed_by_a_range
// CHECK-NOT: graph.softmax
// CHECK: graph.cross_entropy %arg0
func.func @rows_that_are_indexed_by_a_range(%x: !x, %labels: !labels) -> !row {
  %log = graph.softmax %x axis 1 {log} : !x
  %rows = graph.iota : !labels
  %chosen = graph.gather check %log [-1, -1] at %rows, %labels [0] : !x, !labels, !labels -> !row
  return %chosen : !row
}

// CHECK-LABEL: func @a_difference_from_the_log_of_the_sum
// CHECK-NOT: graph.reduce
// CHECK: %[[LOSS:.*]] = graph.cross_entropy %arg0
// CHECK-NEXT: return %[[LOSS]]
func.func @a_difference_from_the_log_of_the_sum(%x: !x, %labels: !labels) -> !row {
  %total = graph.reduce log_sum_exp %x [1] : !x -> !row
  %chosen = graph.gather check %x [0, -1] at %labels [0] : !x, !labels -> !row
  %loss = graph.sub %total, %chosen : !row
  return %loss : !row
}

// CHECK-LABEL: func @a_choice_along_another_axis_is_no_loss
// CHECK-NOT: graph.cross_entropy
func.func @a_choice_along_another_axis_is_no_loss(%x: !x, %labels: !labels) -> !row {
  %log = graph.softmax %x axis 0 {log} : !x
  %chosen = graph.gather check %log [0, -1] at %labels [0] : !x, !labels -> !row
  return %chosen : !row
}

// CHECK-LABEL: func @a_shift_by_an_element_of_each_row
// CHECK: %[[SHIFTED:.*]] = graph.sub
// CHECK: graph.softmax %arg0 axis 1
// CHECK: graph.softmax %[[SHIFTED]] axis 0
func.func @a_shift_by_an_element_of_each_row(%x: !x, %labels: !labels) -> (!x, !x) {
  %chosen = graph.gather check %x [0, -1] at %labels [0] : !x, !labels -> !row
  %spread = graph.broadcast %chosen [0] : !row -> !x
  %shifted = graph.sub %x, %spread : !x
  %rows = graph.softmax %shifted axis 1 : !x
  %columns = graph.softmax %shifted axis 0 : !x
  return %rows, %columns : !x, !x
}
