// RUN: headwater-opt %s --simplify --specialize-masks --simplify 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=REMARK < %t

!x = !graph.array<f32[b, s, 2, 8]>
!sums = !graph.array<f32[b, 2, s]>
!scores = !graph.array<f32[b, 2, s, s]>
!flags = !graph.array<i1[b, 2, s, s]>
!tokens = !graph.array<i1[b, s]>
!plane = !graph.array<i64[s, s]>

// CHECK-LABEL: func @layers_share_the_guard_of_an_added_padding_mask
// CHECK: graph.assume {{.*}} "attention hides only padding on the right"
// CHECK-NOT: graph.assume
// CHECK: graph.attention %arg0, %arg0, %arg0 key_lengths %[[LENGTHS:[^ ]*]] {scale
// CHECK-NEXT: graph.attention {{.*}}, %arg0 key_lengths %[[LENGTHS]] {scale
func.func @layers_share_the_guard_of_an_added_padding_mask(%x: !x, %real: !tokens) -> !x {
  %large = graph.constant dense<1.0e4> : tensor<f32>
  %larges = graph.broadcast %large [] : <f32[]> -> <f32[b, s]>
  %0 = graph.cast %real : !tokens -> <f32[b, s]>
  %1 = graph.mul %0, %larges : <f32[b, s]>
  %2 = graph.sub %1, %larges : <f32[b, s]>
  %bias = graph.broadcast %2 [0, 3] : <f32[b, s]> -> <f32[b, 1, s, s]>
  %3:2 = graph.attention %x, %x, %x bias %bias {scale = 1.0, zeroEmptyRows} : (!x, !x, !x, !graph.array<f32[b, 1, s, s]>) -> (!x, !sums)
  %4:2 = graph.attention %3#0, %x, %x bias %bias {scale = 1.0} : (!x, !x, !x, !graph.array<f32[b, 1, s, s]>) -> (!x, !sums)
  return %4#0 : !x
}

// CHECK-LABEL: func @a_causal_mask_of_positions_needs_no_guard
// CHECK-NEXT: graph.attention %arg0, %arg0, %arg0 {causal, dropoutRatio = 5.000000e-01 : f64, dropoutStream = 7
func.func @a_causal_mask_of_positions_needs_no_guard(%x: !x) -> !x {
  %i = graph.iota : <i64[s]>
  %query = graph.broadcast %i [0] : <i64[s]> -> !plane
  %key = graph.broadcast %i [1] : <i64[s]> -> !plane
  %past = graph.less_or_equal %key, %query : !plane
  %mask = graph.broadcast %past [2, 3] : <i1[s, s]> -> !flags
  %keep = graph.random_mask 0.5 stream 7 : !flags
  %0:2 = graph.attention %x, %x, %x mask %mask keep %keep {scale = 1.0, maskValue = -1.0e9, dropoutRatio = 0.5} : (!x, !x, !x, !flags, !flags) -> (!x, !sums)
  return %0#0 : !x
}

// The probe is too short to show it.
// CHECK-LABEL: func @a_window_is_measured_in_each_batch
// CHECK: graph.assume {{.*}} "attention hides only the future and what is outside of a window"
// CHECK: graph.read_extent {{.*}} as <?window>
// CHECK: graph.attention %arg0, %arg0, %arg0 {causal, {{.*}} window = {{.*}}?window, 0
func.func @a_window_is_measured_in_each_batch(%x: !x) -> !x {
  %i = graph.iota : <i64[s]>
  %query = graph.broadcast %i [0] : <i64[s]> -> !plane
  %key = graph.broadcast %i [1] : <i64[s]> -> !plane
  %width = graph.constant dense<7> : tensor<i64>
  %widths = graph.broadcast %width [] : <i64[]> -> !plane
  %past = graph.less_or_equal %key, %query : !plane
  %distance = graph.sub %query, %key : !plane
  %near = graph.less %distance, %widths : !plane
  %both = graph.and %past, %near : <i1[s, s]>
  %mask = graph.broadcast %both [2, 3] : <i1[s, s]> -> !flags
  %0:2 = graph.attention %x, %x, %x mask %mask {scale = 1.0, maskValue = -1.0e9} : (!x, !x, !x, !flags) -> (!x, !sums)
  return %0#0 : !x
}

// CHECK-LABEL: func @alibi_of_counted_tokens_with_sliced_queries
// CHECK: graph.assume {{.*}} "attention hides only the future and padding on the right"
// CHECK: graph.assume {{.*}} "attention's bias is ALiBi"
// CHECK: graph.attention %arg0, %arg1, %arg1 key_lengths %{{[^ ]*}} {alibiSlopes = array<f32: 6.250000e-02, 3.906250e-03>, causal,
func.func @alibi_of_counted_tokens_with_sliced_queries(%q: !graph.array<f32[b, s - 1, 2, 8]>, %x: !x, %real: !tokens) -> !graph.array<f32[b, s - 1, 2, 8]> {
  %i = graph.iota : <i64[s]>
  %query = graph.broadcast %i [2] : <i64[s]> -> <i64[b, 2, s, s]>
  %key = graph.broadcast %i [3] : <i64[s]> -> <i64[b, 2, s, s]>
  %past = graph.less_or_equal %key, %query : <i64[b, 2, s, s]>
  %reals = graph.broadcast %real [0, 3] : !tokens -> !flags
  %shown = graph.and %past, %reals : !flags
  %ones = graph.cast %real : !tokens -> <f32[b, s]>
  %count = graph.cum_sum %ones axis 1 : <f32[b, s]>
  %position = graph.mul %count, %ones : <f32[b, s]>
  %positions = graph.broadcast %position [0, 3] : <f32[b, s]> -> !scores
  %slope = graph.constant dense<[0.0625, 0.00390625]> : tensor<2xf32>
  %slopes = graph.broadcast %slope [1] : <f32[2]> -> !scores
  %alibi = graph.mul %positions, %slopes : !scores
  %low = graph.constant dense<-3.40282347e+38> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> !scores
  %whole = graph.where %shown, %alibi, %lows : !scores
  %bias = graph.slice %whole at [0, 0, 0, 0] step [1, 1, 1, 1] : !scores -> <f32[b, 2, s - 1, s]>
  %0:2 = graph.attention %q, %x, %x bias %bias {scale = 1.0} : (!graph.array<f32[b, s - 1, 2, 8]>, !x, !x, !graph.array<f32[b, 2, s - 1, s]>) -> (!graph.array<f32[b, s - 1, 2, 8]>, !graph.array<f32[b, 2, s - 1]>)
  return %0#0 : !graph.array<f32[b, s - 1, 2, 8]>
}

// CHECK-LABEL: func @a_learned_bias_stays_without_its_batch_axis
// CHECK: graph.attention {{.*}} bias %{{[^ ]*}} key_lengths {{.*}} !graph.array<f32[1, 2, s, s]>, !graph.array<i32[b]>)
func.func @a_learned_bias_stays_without_its_batch_axis(%x: !x, %real: !tokens, %learned: !graph.array<f32[2, s, s]> {graph.role = "parameter"}) -> !x {
  %low = graph.constant dense<-3.40282347e+38> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> <f32[b, s]>
  %padding = graph.not %real : !tokens
  %0 = graph.cast %padding : !tokens -> <f32[b, s]>
  %1 = graph.mul %0, %lows : <f32[b, s]>
  %2 = graph.broadcast %1 [0, 3] : <f32[b, s]> -> !scores
  %3 = graph.broadcast %learned [1, 2, 3] : <f32[2, s, s]> -> !scores
  %bias = graph.add %3, %2 : !scores
  %4:2 = graph.attention %x, %x, %x bias %bias {scale = 1.0} : (!x, !x, !x, !scores) -> (!x, !sums)
  return %4#0 : !x
}

// CHECK-LABEL: func @an_unexplained_mask_becomes_a_bounded_bias
// CHECK: graph.assume {{.*}} "every query of attention sees a key"
// CHECK: graph.attention %arg0, %arg0, %arg0 bias %{{[^ ]*}} {scale
func.func @an_unexplained_mask_becomes_a_bounded_bias(%x: !x) -> !x {
  %i = graph.iota : <i64[s]>
  %query = graph.broadcast %i [0] : <i64[s]> -> !plane
  %key = graph.broadcast %i [1] : <i64[s]> -> !plane
  %bits = graph.and %query, %key : !plane
  %subset = graph.equal %bits, %key : !plane
  %mask = graph.broadcast %subset [2, 3] : <i1[s, s]> -> !flags
  %0:2 = graph.attention %x, %x, %x mask %mask {scale = 1.0, maskValue = -1.0e9} : (!x, !x, !x, !flags) -> (!x, !sums)
  return %0#0 : !x
}

// CHECK-LABEL: func @a_length_that_the_exporter_fixed_on_one_side
// CHECK: graph.attention {{.*}} key_lengths
func.func @a_length_that_the_exporter_fixed_on_one_side(%x: !graph.array<f32[b, d, 2, 8]>, %real: !graph.array<i1[b, d]>) -> !graph.array<f32[b, d, 2, 8]> {
  graph.require <d> = <5>, "the traced length"
  %k = graph.reshape %x : <f32[b, d, 2, 8]> -> <f32[b, 5, 2, 8]>
  %fixed = graph.reshape %real : <i1[b, d]> -> <i1[b, 5]>
  %mask = graph.broadcast %fixed [0, 3] : <i1[b, 5]> -> <i1[b, 2, d, 5]>
  %0:2 = graph.attention %x, %k, %k mask %mask {scale = 1.0, maskValue = -1.0e9} : (!graph.array<f32[b, d, 2, 8]>, !graph.array<f32[b, 5, 2, 8]>, !graph.array<f32[b, 5, 2, 8]>, !graph.array<i1[b, 2, d, 5]>) -> (!graph.array<f32[b, d, 2, 8]>, !graph.array<f32[b, 2, d]>)
  return %0#0 : !graph.array<f32[b, d, 2, 8]>
}

// CHECK-LABEL: func @a_mild_mask_stays
// CHECK: graph.attention {{.*}} mask
// REMARK: remark: attention stays general: its mask does not hide keys
func.func @a_mild_mask_stays(%x: !x, %real: !tokens) -> !x {
  %mask = graph.broadcast %real [0, 3] : !tokens -> !flags
  %0:2 = graph.attention %x, %x, %x mask %mask {scale = 1.0, maskValue = -5.0} : (!x, !x, !x, !flags) -> (!x, !sums)
  return %0#0 : !x
}

// CHECK-LABEL: func @a_dropout_mask_that_is_read_elsewhere_stays
// CHECK: graph.attention {{.*}} keep
// REMARK: remark: attention stays general: its dropout mask is given, shared or repeated
func.func @a_dropout_mask_that_is_read_elsewhere_stays(%x: !x) -> (!x, !flags) {
  %keep = graph.random_mask 0.5 stream 7 : !flags
  %0:2 = graph.attention %x, %x, %x keep %keep {scale = 1.0, dropoutRatio = 0.5} : (!x, !x, !x, !flags) -> (!x, !sums)
  return %0#0, %keep : !x, !flags
}
