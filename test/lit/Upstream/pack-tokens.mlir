// RUN: headwater-opt %s --skip-ignored-labels --simplify --pack-tokens --simplify | FileCheck %s
// RUN: headwater-opt %s --pack-tokens=bucket --simplify | FileCheck %s --check-prefix=BUCKET

!tokens = !graph.array<f32[b, s, 2, 4]>
!sums = !graph.array<f32[b, 2, s]>
!weight = !graph.array<f32[4, 4]>
!rows = !graph.array<i64[b, s]>
!losses = !graph.array<f32[b, s]>

// Both layers share one set, and its count does not wait for that of the labels.
// CHECK-LABEL: func @library_attention_becomes_ragged
// CHECK:     graph.read_extent %{{.*}} as <?labelled>
// CHECK-NOT: , !graph.array<i64[?labelled]>
// CHECK:     graph.read_extent %{{.*}} as <?tokens>
// CHECK-NOT: graph.read_extent
// CHECK:     graph.matmul {{.*}}?tokens, 2, 4]>
// CHECK:     graph.attention {{.*}} query_starts {{.*}}extents[s, s]
// CHECK-NOT: graph.gather
// CHECK:     graph.attention {{.*}} query_starts
// CHECK:     graph.matmul {{.*}}?labelled, 4]>
// BUCKET-LABEL: func @library_attention_becomes_ragged
// BUCKET: graph.read_extent %{{.*}} as <?unpadded>
// BUCKET-NOT: as <?unpadded
// BUCKET: graph.attention {{.*}}extents[64 * floordiv(s + 63, 64), 64 * floordiv(s + 63, 64)]{{.*}}?unpadded
func.func @library_attention_becomes_ragged(%x: !tokens, %w: !weight, %v: !graph.array<f32[2, 4, 4]>, %n: !graph.array<i32[b]>, %y: !rows) -> !losses {
  %0 = graph.matmul "bshk,kn->bshn" %x, %w : !tokens, !weight -> !tokens
  %1:2 = graph.attention %0, %0, %0 key_lengths %n {scale = 1.0} : (!tokens, !tokens, !tokens, !graph.array<i32[b]>) -> (!tokens, !sums)
  %2 = graph.add %0, %1#0 : !tokens
  %3:2 = graph.attention %2, %2, %2 key_lengths %n {scale = 1.0} : (!tokens, !tokens, !tokens, !graph.array<i32[b]>) -> (!tokens, !sums)
  %4 = graph.matmul "bshk,hkn->bsn" %3#0, %v : !tokens, <f32[2, 4, 4]> -> <f32[b, s, 4]>
  %5 = graph.cross_entropy %4, %y ignore -100 : <f32[b, s, 4]>, !rows -> !losses
  return %5 : !losses
}

// CHECK-LABEL: func @general_attention_is_padded_again
// CHECK: graph.matmul {{.*}}?tokens, 2, 4]>
// CHECK: graph.attention {{.*}} -> (!graph.array<f32[b, s, 2, 4]>
func.func @general_attention_is_padded_again(%x: !tokens, %w: !weight, %v: !graph.array<f32[2, 4, 4]>, %m: !graph.array<i1[b, 2, s, s]>, %y: !rows) -> !losses {
  %0 = graph.matmul "bshk,kn->bshn" %x, %w : !tokens, !weight -> !tokens
  %1:2 = graph.attention %0, %0, %0 mask %m {scale = 1.0, maskValue = -1.0e9} : (!tokens, !tokens, !tokens, !graph.array<i1[b, 2, s, s]>) -> (!tokens, !sums)
  %2 = graph.matmul "bshk,hkn->bsn" %1#0, %v : !tokens, <f32[2, 4, 4]> -> <f32[b, s, 4]>
  %3 = graph.cross_entropy %2, %y ignore -100 : <f32[b, s, 4]>, !rows -> !losses
  return %3 : !losses
}

// CHECK-LABEL: func @unmasked_attention_needs_every_token
// CHECK-NOT: ?tokens
func.func @unmasked_attention_needs_every_token(%x: !tokens, %w: !weight, %v: !graph.array<f32[2, 4, 4]>, %y: !rows) -> !losses {
  %0 = graph.matmul "bshk,kn->bshn" %x, %w : !tokens, !weight -> !tokens
  %1:2 = graph.attention %0, %0, %0 {scale = 1.0} : (!tokens, !tokens, !tokens) -> (!tokens, !sums)
  %2 = graph.matmul "bshk,hkn->bsn" %1#0, %v : !tokens, <f32[2, 4, 4]> -> <f32[b, s, 4]>
  %3 = graph.cross_entropy %2, %y ignore -100 : <f32[b, s, 4]>, !rows -> !losses
  return %3 : !losses
}

// CHECK-LABEL: func @sum_over_padding_needs_every_token
// CHECK-NOT: ?tokens
func.func @sum_over_padding_needs_every_token(%x: !tokens, %w: !weight, %n: !graph.array<i32[b]>) -> !graph.array<f32[b, 2, 4]> {
  %0 = graph.matmul "bshk,kn->bshn" %x, %w : !tokens, !weight -> !tokens
  %1:2 = graph.attention %0, %0, %0 key_lengths %n {scale = 1.0} : (!tokens, !tokens, !tokens, !graph.array<i32[b]>) -> (!tokens, !sums)
  %2 = graph.reduce sum %1#0 [1] : !tokens -> <f32[b, 2, 4]>
  return %2 : !graph.array<f32[b, 2, 4]>
}
