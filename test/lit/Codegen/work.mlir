// How much a GPU's thread has to do for the bytes that it moves.

// RUN: rm -rf %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/loop_*.ptx | FileCheck %s --check-prefix=PATCHES
// RUN: cat %t/row_*.ptx | FileCheck %s --check-prefix=LIGHT --implicit-check-not=bar.sync

// Only the image's number takes a division of 64 bits.
// PATCHES:     mul.hi.u64
// PATCHES-NOT: mul.hi.u64
// PATCHES:     ld.global
!images = !graph.array<f32[n, 3, 14, 16, 14, 16]>
!patches = !graph.array<f32[n, 14, 14, 3, 16, 16]>
func.func @patches(%x: !images) -> !patches {
  %0 = graph.transpose %x [0, 2, 4, 1, 3, 5] : !images -> !patches
  return %0 : !patches
}

// One warp has a whole row of halves.
// LIGHT-COUNT-3: ld.global{{.*}}.v{{[24]}}
// LIGHT:         shfl.sync
// The norm's factor is one instruction.
// LIGHT:         rsqrt.approx.f32
!halves = !graph.array<bf16[n, 768]>
func.func @light(%x: !halves) -> !halves {
  %0 = graph.reduce max %x [1] : !halves -> <bf16[n]>
  %1 = graph.cast %0 : <bf16[n]> -> <f32[n]>
  %2 = graph.constant dense<1.0> : tensor<f32>
  %3 = graph.broadcast %2 [] : <f32[]> -> <f32[n]>
  %4 = graph.add %1, %3 : <f32[n]>
  %5 = graph.sqrt %4 : <f32[n]>
  %6 = graph.div %3, %5 : <f32[n]>
  %7 = graph.cast %6 : <f32[n]> -> <bf16[n]>
  %8 = graph.broadcast %7 [0] : <bf16[n]> -> !halves
  %9 = graph.mul %x, %8 : !halves
  return %9 : !halves
}
