// RUN: headwater-opt %s --call-libraries=only-with-gelu=true | FileCheck %s

!rows = !graph.array<bf16[n, 8]>
!weight = !graph.array<bf16[8, 8]>

// CHECK-LABEL: func @a_gelu_between_products_joins_the_first
// CHECK: plan.matmul {{.*}} bias %arg2 {{.*}} -> (!graph.array<bf16[1, n, 8]>, !graph.array<bf16[1, n, 8]>)
// CHECK-NOT: graph.gelu
// CHECK: graph.matmul
func.func @a_gelu_between_products_joins_the_first(%x: !rows, %w: !weight, %bias: !graph.array<bf16[8]>) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %1 = graph.broadcast %bias [1] : <bf16[8]> -> <bf16[n, 8]>
  %2 = graph.add %0, %1 : <bf16[n, 8]>
  %3 = graph.cast %2 : <bf16[n, 8]> -> <f32[n, 8]>
  %4 = graph.gelu %3 {approximate} : <f32[n, 8]>
  %5 = graph.cast %4 : <f32[n, 8]> -> <bf16[n, 8]>
  %6 = graph.matmul "mk,kn->mn" %5, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  return %6 : !rows
}

// CHECK-LABEL: func @the_exact_gelu_stays
// CHECK-NOT: plan.matmul
// CHECK: return
func.func @the_exact_gelu_stays(%x: !rows, %w: !weight) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 : <bf16[n, 8]>
  %2 = graph.matmul "mk,kn->mn" %1, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  return %2 : !rows
}

// CHECK-LABEL: func @a_gelu_that_a_kernel_reads_stays
// CHECK-NOT: plan.matmul
// CHECK: return
func.func @a_gelu_that_a_kernel_reads_stays(%x: !rows, %w: !weight) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 {approximate} : <bf16[n, 8]>
  %2 = graph.mul %1, %x : <bf16[n, 8]>
  return %2 : !rows
}
