// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/loop_*.fusion | FileCheck %s --check-prefix=OPS
// RUN: cat %t/loop_*.ptx | FileCheck %s --check-prefix=ROLL
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}

// OPS: plan.fusion "loop"
// OPS: graph.concat

// Both pieces take the same load.
// ROLL:     ld.global{{.*}}.v{{[24]}}
// ROLL-NOT: ld.global
!image = !graph.array<f32[n, 14, 384]>
func.func @roll(%x: !image) -> !image {
  %0 = graph.slice %x at [0, 3, 0] step [1, 1, 1] : !image -> <f32[n, 11, 384]>
  %1 = graph.slice %x at [0, 0, 0] step [1, 1, 1] : !image -> <f32[n, 3, 384]>
  %2 = graph.concat %0, %1 axis 1 : !graph.array<f32[n, 11, 384]>, !graph.array<f32[n, 3, 384]> -> !image
  return %2 : !image
}
