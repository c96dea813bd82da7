// RUN: headwater-opt %s --simplify | FileCheck %s

!flat = !graph.array<f32[16 * n]>
!part = !graph.array<f32[n, 8]>

// CHECK-LABEL: @writes_a_view_of_positions
//       CHECK:   %[[ROWS:.*]] = graph.reshape %arg0
//       CHECK:   %[[REST:.*]] = graph.slice %[[ROWS]] at [0, 0]
//       CHECK:   graph.concat %[[REST]], %arg1 axis 1
//   CHECK-NOT:   graph.scatter
func.func @writes_a_view_of_positions(%x: !flat, %y: !part) -> !flat {
  %0 = graph.iota : <i64[16 * n]>
  %1 = graph.reshape %0 : <i64[16 * n]> -> <i64[n, 16]>
  %2 = graph.slice %1 at [0, 8] step [1, 1] : <i64[n, 16]> -> <i64[n, 8]>
  %3 = graph.scatter check %x [-1] at %2 [0, 1] assign %y : <f32[16 * n]>, <f32[n, 8]>, !graph.array<i64[n, 8]>
  return %3 : !flat
}

// CHECK-LABEL: @keeps_a_small_write_in_place
//       CHECK:   graph.scatter
func.func @keeps_a_small_write_in_place(%x: !graph.array<f32[100]>, %y: !graph.array<f32[2]>) -> !graph.array<f32[100]> {
  %0 = graph.constant dense<[4, 5]> : tensor<2xi64>
  %1 = graph.scatter check %x [-1] at %0 [0] assign %y : <f32[100]>, <f32[2]>, !graph.array<i64[2]>
  return %1 : !graph.array<f32[100]>
}

// Indices that pass an end of the axis, or change their sign, are no slice.
// CHECK-LABEL: @keeps_other_indices
// CHECK-COUNT-3: graph.gather
func.func @keeps_other_indices(%x: !graph.array<f32[6]>) -> (!graph.array<f32[3]>, !graph.array<f32[3]>, !graph.array<f32[3]>) {
  %0 = graph.constant dense<[2, 4, 6]> : tensor<3xi64>
  %1 = graph.constant dense<[-1, 0, 1]> : tensor<3xi64>
  %2 = graph.constant dense<[1, 0, -1]> : tensor<3xi64>
  %3 = graph.gather check %x [-1] at %0 [0] : <f32[6]>, !graph.array<i64[3]> -> <f32[3]>
  %4 = graph.gather check %x [-1] at %1 [0] : <f32[6]>, !graph.array<i64[3]> -> <f32[3]>
  %5 = graph.gather check %x [-1] at %2 [0] : <f32[6]>, !graph.array<i64[3]> -> <f32[3]>
  return %3, %4, %5 : !graph.array<f32[3]>, !graph.array<f32[3]>, !graph.array<f32[3]>
}
