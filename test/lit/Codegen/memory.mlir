// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/scatter_*.ptx | FileCheck %s --check-prefix=SCATTER
// RUN: grep -l evict_last %t/row_*.ptx | xargs cat | FileCheck %s --check-prefix=LONG
// RUN: grep -l nanosleep %t/row_*.ptx | xargs cat | FileCheck %s --check-prefix=AHEAD
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_90 -o %t/cubin %}

// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_80 folder=%t"
// RUN: cat %t/*.ptx | FileCheck %s --check-prefix=OLDER --implicit-check-not=red.global.add.v4 --implicit-check-not=evict_last --implicit-check-not=volatile
// RUN: %if ptxas %{ find %t -name '*.ptx' | xargs -n1 ptxas -arch=sm_80 -o %t/cubin %}

// Updates are read for the last time, and added four at once.
// SCATTER: ld.global.cs.v4
// SCATTER: red.global.add.v4.f32
// OLDER:   atom.global.add.f32
!table = !graph.array<f32[1000, 512]>
!rows = !graph.array<f32[n, 512]>
!words = !graph.array<i64[n]>
func.func @scatter(%table: !table, %rows: !rows, %words: !words) -> !table {
  %0 = graph.scatter check %table [-1, 1] at %words [0] add %rows : !table, !rows, !words
  return %0 : !table
}

// The start of a very long row stays near. The second sweep leaves nothing.
// LONG: ld.global.L1::evict_last.L2::cache_hint.v4
// LONG: ld.global.v{{[24]}}
// LONG: ld.global.cs.v4
// LONG: st.global.cs.v4
!logits = !graph.array<f32[n, 131072]>
func.func @long(%x: !logits) -> !logits {
  %0 = graph.reduce sum %x [1] : !logits -> <f32[n]>
  %1 = graph.broadcast %0 [0] : <f32[n]> -> !logits
  %2 = graph.sub %x, %1 : !logits
  return %2 : !logits
}

// The first row has arrived before the loop, which asks for the others.
// AHEAD: ld.global{{.*}}.v{{[24]}}
// AHEAD: nanosleep
// AHEAD: ld.global{{.*}}.v{{[24]}}
func.func @ahead(%table: !table, %words: !words) -> !graph.array<f32[512]> {
  %0 = graph.gather check %table [-1, 1] at %words [0] : !table, !words -> !rows
  %1 = graph.reduce sum %0 [1] : !rows -> <f32[n]>
  %2 = graph.broadcast %1 [0] : <f32[n]> -> !rows
  %3 = graph.mul %0, %2 : !rows
  %4 = graph.reduce sum %3 [0] : !rows -> <f32[512]>
  return %4 : !graph.array<f32[512]>
}
