// RUN: rm -rf %t && mkdir %t
// RUN: headwater-opt %s --fuse --schedule --plan-memory --compile-kernels="target=sm_90 folder=%t"
// RUN: cat %t/*.ptx | FileCheck %s

// Each byte is loaded with its sign, and is not cut out of a word.
// CHECK-NOT: prmt
// CHECK-COUNT-3: ld.global.s8
// CHECK-NOT: prmt
func.func @main(%a: !graph.array<i8[64]> {graph.name = "a"}, %b: !graph.array<i8[64]> {graph.name = "b"}) -> (!graph.array<i1[64]> {graph.name = "y"}) {
  %0 = graph.less %a, %b : <i8[64]>
  return %0 : !graph.array<i1[64]>
}

// Nor where a short row is padded.
func.func @padded(%a: !graph.array<i8[64, 4]> {graph.name = "a"}) -> (!graph.array<f32[64, 8]> {graph.name = "y"}) {
  %0 = graph.cast %a : <i8[64, 4]> -> <f32[64, 4]>
  %zero = graph.constant dense<0.0> : tensor<f32>
  %1 = graph.pad %0, %zero at [0, 0] step [1, 1] : <f32[64, 4]>, <f32[]> -> <f32[64, 8]>
  return %1 : !graph.array<f32[64, 8]>
}
