// RUN: headwater-opt %s --compact-gradients --fuse | FileCheck %s

!table = !graph.array<f32[32768, 256]>
!half = !graph.array<bf16[32768, 256]>
!rows = !graph.array<f32[n, 256]>
!words = !graph.array<i64[n]>
!scalar = !graph.array<f32[]>

// CHECK-LABEL: func @the_norm_reads_only_the_rows
// CHECK:       graph.scatter skip {{.*}} : <f32[min(n, 32768), 256]>
// CHECK-NOT:   graph.gather
// CHECK:       plan.partial_reduce
// CHECK:       graph.gather skip
func.func @the_norm_reads_only_the_rows(%words: !words, %rows: !rows) -> !table {
  %zero = graph.constant dense<0.0> : tensor<f32>
  %zeros = graph.broadcast %zero [] : !scalar -> !table
  %0 = graph.scatter check %zeros [-1, 1] at %words [0] add %rows : !table, !rows, !words
  %1 = graph.mul %0, %0 : !table
  %2 = graph.reduce sum %1 [0, 1] : !table -> !scalar
  %3 = graph.broadcast %2 [] : !scalar -> !table
  %4 = graph.div %0, %3 : !table
  return %4 : !table
}

// CHECK-LABEL: func @a_tied_gradient_stays_whole
// CHECK-NOT:   graph.gather
func.func @a_tied_gradient_stays_whole(%words: !words, %rows: !rows, %tied: !half) -> !table {
  %wide = graph.cast %tied : !half -> !table
  %0 = graph.scatter check %wide [-1, 1] at %words [0] add %rows : !table, !rows, !words
  %1 = graph.mul %0, %0 : !table
  %2 = graph.reduce sum %1 [0, 1] : !table -> !scalar
  %3 = graph.broadcast %2 [] : !scalar -> !table
  %4 = graph.div %0, %3 : !table
  return %4 : !table
}

// CHECK-LABEL: func @a_sum_over_batches_is_updated_in_place
// CHECK-NOT:   graph.gather
func.func @a_sum_over_batches_is_updated_in_place(%words: !words, %rows: !rows, %sum: !table) -> !table {
  %zero = graph.constant dense<0.0> : tensor<f32>
  %zeros = graph.broadcast %zero [] : !scalar -> !table
  %0 = graph.scatter check %zeros [-1, 1] at %words [0] add %rows : !table, !rows, !words
  %1 = graph.add %sum, %0 : !table
  return %1 : !table
}
