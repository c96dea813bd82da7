// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: grep -l minnctapersm %t/row_*.ptx | xargs cat | FileCheck %s --check-prefix=TILES
// RUN: grep -l shfl %t/row_*.ptx | xargs cat | FileCheck %s --check-prefix=GROUPS
// RUN: grep -L ld.global %t/loop_*.ptx | xargs cat | FileCheck %s --check-prefix=ZEROS
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}

// All blocks of a sum run at once.
// TILES: .maxntid 256
// TILES: .minnctapersm 2
!wide = !graph.array<f32[n, 512]>
func.func @tiles(%x: !graph.array<bf16[n, 3072]>) -> !graph.array<bf16[3072]> {
  %0 = graph.reduce sum %x [0] : <bf16[n, 3072]> -> <bf16[3072]>
  return %0 : !graph.array<bf16[3072]>
}

// A row's threads wait only for each other.
// GROUPS: {{bar(rier)?}}.sync {{.*}}%r{{[0-9]+}}, 64;
func.func @groups(%x: !wide) -> !graph.array<f32[512]> {
  %0 = graph.reduce sum %x [1] : !wide -> <f32[n]>
  %1 = graph.broadcast %0 [0] : <f32[n]> -> !wide
  %2 = graph.mul %x, %1 : !wide
  %3 = graph.reduce sum %2 [0] : !wide -> <f32[512]>
  return %3 : !graph.array<f32[512]>
}

// A large table's zeros do not push the updates out of the cache.
// ZEROS: st.global.cs.v4
!table = !graph.array<f32[50000, 512]>
func.func @zeros(%rows: !wide, %words: !graph.array<i64[n]>) -> !table {
  %0 = graph.constant dense<0.0> : tensor<f32>
  %1 = graph.broadcast %0 [] : <f32[]> -> !table
  %2 = graph.scatter check %1 [-1, 1] at %words [0] add %rows : !table, !wide, !graph.array<i64[n]>
  return %2 : !table
}
