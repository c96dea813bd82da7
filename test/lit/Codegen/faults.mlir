// A thread keeps its fault in a register, also where a loop comes before the
// first check, and in a group of kernels.

// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_80 folder=%t"
// RUN: cat %t/bins_group_*.ptx | FileCheck %s --implicit-check-not=.local
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_80 -o %t/cubin %}

// CHECK: atom.shared.add.f32
!bins = !graph.array<f32[m, n, 40]>
!updates = !graph.array<f32[m, n, k]>
!index = !graph.array<i64[m, n, k]>
func.func @main(%x: !bins, %y: !bins, %i: !index, %u: !updates, %v: !updates) -> (!bins, !bins) {
  %0 = graph.scatter check %x [0, 1, -1] at %i [0, 1, 2] add %u : !bins, !updates, !index
  %1 = graph.scatter check %y [0, 1, -1] at %i [0, 1, 2] add %v : !bins, !updates, !index
  return %0, %1 : !bins, !bins
}
