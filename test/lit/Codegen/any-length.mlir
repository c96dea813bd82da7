// A row whose length is not fixed has a version for round lengths. Only what
// such a length aligns is read as a vector.

// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/row_*.mlir | FileCheck %s
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}

// CHECK:     llvm.load {{.*}} -> f32
// CHECK-DAG: llvm.load {{.*}}alignment = 16{{.*}} -> vector<4xf32>
// CHECK-DAG: llvm.load {{.*}}alignment = 4{{.*}} -> vector<4xf32>
!rows = !graph.array<f32[m, n]>
func.func @main(%x: !rows, %y: !graph.array<f32[m, n + 1]>) -> !graph.array<f32[m]> {
  %0 = graph.slice %y at [0, 0] step [1, 1] : <f32[m, n + 1]> -> !rows
  %1 = graph.mul %x, %0 : !rows
  %2 = graph.reduce sum %1 [1] : !rows -> <f32[m]>
  return %2 : !graph.array<f32[m]>
}
