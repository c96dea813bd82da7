// RUN: headwater-opt %s --call-libraries='only-with-gelu=true hopper=true' | FileCheck %s

!rows = !graph.array<bf16[n, 8]>
!weight = !graph.array<bf16[8, 8]>

// CHECK-LABEL: func @a_gelu_and_its_gradient_join_their_products
// CHECK: plan.matmul {{.*}} {exactGelu} {{.*}} -> (!graph.array<bf16[1, n, 8]>, !graph.array<bf16[1, n, 8]>)
// CHECK: %{{.*}}, %[[PARTS:.*]] = plan.matmul {{.*}} slope_at {{.*}} {exactGelu} {{.*}}, !graph.array<f32[{{.*}}192{{.*}}, 8]>)
// CHECK-NEXT: graph.reduce {{.*}}%[[PARTS]]
// CHECK-NOT: graph.gelu
// CHECK: return
func.func @a_gelu_and_its_gradient_join_their_products(%x: !rows, %w: !weight, %g: !rows) -> (!rows, !rows, !graph.array<f32[8]>) {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 : <bf16[n, 8]>
  %2 = graph.matmul "mk,kn->mn" %1, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %3 = graph.matmul "mn,kn->mk" %g, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %4 = graph.cast %3 : <bf16[n, 8]> -> <f32[n, 8]>
  %5 = graph.cast %0 : <bf16[n, 8]> -> <f32[n, 8]>
  %6 = graph.gelu_slope %5 : <f32[n, 8]>
  %7 = graph.mul %4, %6 : <f32[n, 8]>
  %8 = graph.cast %7 : <f32[n, 8]> -> <bf16[n, 8]>
  %9 = graph.cast %8 : <bf16[n, 8]> -> <f32[n, 8]>
  %10 = graph.reduce sum %9 [0] : <f32[n, 8]> -> <f32[8]>
  return %2, %8, %10 : !rows, !rows, !graph.array<f32[8]>
}

// CHECK-LABEL: func @a_product_that_is_read_as_it_is_takes_no_slope
// CHECK-NOT: slope_at
// CHECK: graph.gelu_slope
func.func @a_product_that_is_read_as_it_is_takes_no_slope(%x: !rows, %w: !weight, %g: !rows) -> (!rows, !rows, !rows) {
  %0 = graph.matmul "mk,kn->mn" %x, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 : <bf16[n, 8]>
  %2 = graph.matmul "mk,kn->mn" %1, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %3 = graph.matmul "mn,kn->mk" %g, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %4 = graph.gelu_slope %0 : <bf16[n, 8]>
  %5 = graph.mul %3, %4 : <bf16[n, 8]>
  return %2, %3, %5 : !rows, !rows, !rows
}

// CHECK-LABEL: func @a_slope_at_what_a_kernel_computes_stays
// CHECK-NOT: plan.matmul
// CHECK: return
func.func @a_slope_at_what_a_kernel_computes_stays(%x: !rows, %w: !weight, %g: !rows) -> !rows {
  %0 = graph.add %x, %x : <bf16[n, 8]>
  %1 = graph.matmul "mn,kn->mk" %g, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  %2 = graph.gelu_slope %0 : <bf16[n, 8]>
  %3 = graph.mul %1, %2 : <bf16[n, 8]>
  return %3 : !rows
}

// CHECK-LABEL: func @rows_that_are_not_aligned_keep_their_gelu
// CHECK-NOT: plan.matmul
// CHECK: return
func.func @rows_that_are_not_aligned_keep_their_gelu(%x: !graph.array<bf16[n, 3]>, %v: !graph.array<bf16[3, 8]>, %w: !weight) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %v : <bf16[n, 3]>, <bf16[3, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 : <bf16[n, 8]>
  %2 = graph.matmul "mk,kn->mn" %1, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  return %2 : !rows
}

// CHECK-LABEL: func @a_deep_product_keeps_its_gelu
// CHECK-NOT: plan.matmul
// CHECK: return
func.func @a_deep_product_keeps_its_gelu(%x: !graph.array<bf16[n, 2056]>, %v: !graph.array<bf16[2056, 8]>, %w: !weight) -> !rows {
  %0 = graph.matmul "mk,kn->mn" %x, %v : <bf16[n, 2056]>, <bf16[2056, 8]> -> <bf16[n, 8]>
  %1 = graph.gelu %0 : <bf16[n, 8]>
  %2 = graph.matmul "mk,kn->mn" %1, %w : <bf16[n, 8]>, <bf16[8, 8]> -> <bf16[n, 8]>
  return %2 : !rows
}
