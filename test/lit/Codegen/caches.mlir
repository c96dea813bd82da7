// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/loop_*.ptx | FileCheck %s --check-prefix=BETWEEN
// RUN: cat %t/row_*.ptx | FileCheck %s --check-prefix=SUM
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}

// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_80 folder=%t"
// RUN: cat %t/*.ptx | FileCheck %s --check-prefix=OLDER --implicit-check-not=evict_last --implicit-check-not=volatile

// The sum has a version for an array that fits the cache, and one for others.
// SUM-DAG: ld.global.v{{[24]}}
// SUM-DAG: ld.global.cs.v4

// The next kernel starts where the first product has ended, and its result
// stays for the second.
// BETWEEN: %ctaid.x
// BETWEEN: sub.s64
// BETWEEN: ld.global.cs.v4
// BETWEEN: L2::evict_last{{.*}}st.global.L2::cache_hint.v4
// OLDER:   st.global.v{{[24]}}
!x = !graph.array<f32[1, m * n, 64]>
!w = !graph.array<f32[1, 64, 64]>
func.func @norm(%x: !x, %w: !w) -> !x {
  %0 = plan.matmul %x, %w : (!x, !w) -> !x
  %1 = graph.reduce sum %0 [0, 1] : !x -> <f32[64]>
  %2 = graph.broadcast %1 [2] : <f32[64]> -> !x
  %3 = graph.sub %0, %2 : !x
  %4 = plan.matmul %3, %w : (!x, !w) -> !x
  return %4 : !x
}
