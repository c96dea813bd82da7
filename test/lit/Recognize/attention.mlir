// RUN: headwater-opt %s --simplify --recognize-attention --simplify | FileCheck %s

!tokens = !graph.array<f32[b, s, 4, 8]>
!heads = !graph.array<f32[b, 4, s, 8]>
!scores = !graph.array<f32[b, 4, s, s]>
!flags = !graph.array<i1[b, 4, s, s]>
!merged = !graph.array<f32[4 * b, s, 8]>
!mergedScores = !graph.array<f32[4 * b, s, s]>

// CHECK-LABEL: func @scales_on_both_sides_dropout_and_empty_rows
// CHECK-NEXT: graph.attention %arg0, %arg1, %arg2 keep %arg3
// CHECK-SAME: dropoutRatio = 2.500000e-01 {{.*}} scale = 2.500000e-01 {{.*}} zeroEmptyRows
// CHECK-NEXT: return
func.func @scales_on_both_sides_dropout_and_empty_rows(%q: !tokens, %k: !tokens, %v: !tokens, %keep: !flags) -> !tokens {
  %half = graph.constant dense<0.5> : tensor<f32>
  %scale = graph.broadcast %half [] : <f32[]> -> !heads
  %zero = graph.constant dense<0.0> : tensor<f32>
  %zeros = graph.broadcast %zero [] : <f32[]> -> !scores
  %0 = graph.transpose %q [0, 2, 1, 3] : !tokens -> !heads
  %1 = graph.transpose %k [0, 2, 1, 3] : !tokens -> !heads
  %2 = graph.mul %0, %scale : !heads
  %3 = graph.mul %1, %scale : !heads
  %4 = graph.matmul "bhqd,bhkd->bhqk" %2, %3 : !heads, !heads -> !scores
  %5 = graph.softmax %4 axis 3 : !scores
  %6 = graph.is_nan %5 : !scores
  %7 = graph.where %6, %zeros, %5 : !scores
  %8 = graph.dropout %7, %keep, 0.25 : !scores
  %9 = graph.matmul "bhqk,bkhd->bqhd" %8, %v : !scores, !tokens -> !tokens
  return %9 : !tokens
}

// CHECK-LABEL: func @batch_and_heads_in_one_axis
// CHECK-NEXT: %[[BIAS:.*]] = graph.broadcast %arg3 [0, 1, 3]
// CHECK-NEXT: graph.attention %arg0, %arg0, %arg0 bias %[[BIAS]] mask %arg2
func.func @batch_and_heads_in_one_axis(%x: !tokens, %unused: !tokens, %shown: !flags, %alibi: !graph.array<f32[b, 4, s]>) -> !merged {
  %low = graph.constant dense<-1.0e4> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> !scores
  %0 = graph.transpose %x [0, 2, 1, 3] : !tokens -> !heads
  %1 = graph.reshape %0 : !heads -> !merged
  %2 = graph.matmul "nqd,nkd->nqk" %1, %1 : !merged, !merged -> !mergedScores
  %3 = graph.reshape %alibi : <f32[b, 4, s]> -> <f32[4 * b, s]>
  %4 = graph.broadcast %3 [0, 2] : <f32[4 * b, s]> -> !mergedScores
  %5 = graph.add %4, %2 : !mergedScores
  %6 = graph.reshape %5 : !mergedScores -> !scores
  %7 = graph.where %shown, %6, %lows : !scores
  %8 = graph.softmax %7 axis 3 : !scores
  %9 = graph.reshape %8 : !scores -> !mergedScores
  %10 = graph.matmul "nqk,nkd->nqd" %9, %1 : !mergedScores, !merged -> !merged
  return %10 : !merged
}

// CHECK-LABEL: func @repeated_key_heads_are_not_repeated
// CHECK-NEXT: graph.attention %arg0, %arg1, %arg1
// CHECK-NEXT: return
func.func @repeated_key_heads_are_not_repeated(%q: !tokens, %k: !graph.array<f32[b, s, 2, 8]>) -> !tokens {
  %0 = graph.broadcast %k [0, 1, 2, 4] : <f32[b, s, 2, 8]> -> <f32[b, s, 2, 2, 8]>
  %1 = graph.reshape %0 : <f32[b, s, 2, 2, 8]> -> !tokens
  %2 = graph.matmul "bqhd,bkhd->bhqk" %q, %1 : !tokens, !tokens -> !scores
  %3 = graph.softmax %2 axis 3 : !scores
  %4 = graph.matmul "bhqk,bkhd->bqhd" %3, %1 : !scores, !tokens -> !tokens
  return %4 : !tokens
}

// Tiled key heads serve every other query head, so those are reordered.
// CHECK-LABEL: func @tiled_key_heads
// CHECK: graph.transpose
// CHECK: graph.attention %{{.*}}, %arg1, %arg1
func.func @tiled_key_heads(%q: !tokens, %k: !graph.array<f32[b, s, 2, 8]>) -> !tokens {
  %0 = graph.broadcast %k [0, 1, 3, 4] : <f32[b, s, 2, 8]> -> <f32[b, s, 2, 2, 8]>
  %1 = graph.reshape %0 : <f32[b, s, 2, 2, 8]> -> !tokens
  %2 = graph.matmul "bqhd,bkhd->bhkq" %q, %1 : !tokens, !tokens -> !scores
  %3 = graph.softmax %2 axis 2 : !scores
  %4 = graph.matmul "bkhd,bhkq->bqhd" %1, %3 : !tokens, !scores -> !tokens
  return %4 : !tokens
}

// CHECK-LABEL: func @a_second_mask_that_is_added_after_the_first
// CHECK: graph.attention {{.*}} bias {{.*}} mask
func.func @a_second_mask_that_is_added_after_the_first(%x: !tokens, %shown: !flags, %padding: !flags) -> !tokens {
  %low = graph.constant dense<-3.40282347e+38> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.where %shown, %0, %lows : !scores
  %2 = graph.cast %padding : !flags -> !scores
  %3 = graph.mul %2, %lows : !scores
  %4 = graph.add %1, %3 : !scores
  %5 = graph.softmax %4 axis 3 : !scores
  %6 = graph.matmul "bhqk,bkhd->bqhd" %5, %x : !scores, !tokens -> !tokens
  return %6 : !tokens
}

// CHECK-LABEL: func @a_floor_under_the_scores_moves_to_the_bias
// CHECK: %[[BIAS:.*]] = graph.max
// CHECK-NEXT: graph.attention %arg0, %arg0, %arg0 bias %[[BIAS]]
func.func @a_floor_under_the_scores_moves_to_the_bias(%x: !tokens, %padding: !flags) -> !tokens {
  %low = graph.constant dense<-3.40282347e+38> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.cast %padding : !flags -> !scores
  %2 = graph.mul %1, %lows : !scores
  %3 = graph.add %0, %2 : !scores
  %4 = graph.add %3, %2 : !scores
  %5 = graph.max %4, %lows : !scores
  %6 = graph.softmax %5 axis 3 : !scores
  %7 = graph.matmul "bhqk,bkhd->bqhd" %6, %x : !scores, !tokens -> !tokens
  return %7 : !tokens
}

// CHECK-LABEL: func @a_bias_after_a_mild_mask_has_no_general_form
// CHECK-NOT: graph.attention
func.func @a_bias_after_a_mild_mask_has_no_general_form(%x: !tokens, %shown: !flags, %bias: !scores) -> !tokens {
  %low = graph.constant dense<-2.0> : tensor<f32>
  %lows = graph.broadcast %low [] : <f32[]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.where %shown, %0, %lows : !scores
  %2 = graph.add %1, %bias : !scores
  %3 = graph.softmax %2 axis 3 : !scores
  %4 = graph.matmul "bhqk,bkhd->bqhd" %3, %x : !scores, !tokens -> !tokens
  return %4 : !tokens
}

// CHECK-LABEL: func @a_softmax_over_the_axis_that_is_not_summed
// CHECK-NOT: graph.attention
func.func @a_softmax_over_the_axis_that_is_not_summed(%x: !tokens) -> !tokens {
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.softmax %0 axis 2 : !scores
  %2 = graph.matmul "bhqk,bkhd->bqhd" %1, %x : !scores, !tokens -> !tokens
  return %2 : !tokens
}

// CHECK-LABEL: func @probabilities_that_are_needed_anyway
// CHECK-NOT: graph.attention
func.func @probabilities_that_are_needed_anyway(%x: !tokens) -> (!tokens, !scores) {
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.softmax %0 axis 3 : !scores
  %2 = graph.matmul "bhqk,bkhd->bqhd" %1, %x : !scores, !tokens -> !tokens
  return %2, %1 : !tokens, !scores
}

// CHECK-LABEL: func @a_scale_of_each_head_goes_to_the_queries
// CHECK:      %[[SCALED:.*]] = graph.mul %arg0, %{{.*}} : <f32[b, s, 4, 8]>
// CHECK-NEXT: graph.attention %[[SCALED]], %arg0, %arg0
func.func @a_scale_of_each_head_goes_to_the_queries(%x: !tokens, %scale: !graph.array<f32[4]>) -> !tokens {
  %scales = graph.broadcast %scale [1] : <f32[4]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.mul %scales, %0 : !scores
  %2 = graph.softmax %1 axis 3 : !scores
  %3 = graph.matmul "bhqk,bkhd->bqhd" %2, %x : !scores, !tokens -> !tokens
  return %3 : !tokens
}

// CHECK-LABEL: func @a_scale_of_each_key_does_not
// CHECK-NOT: graph.attention
func.func @a_scale_of_each_key_does_not(%x: !tokens, %scale: !graph.array<f32[s]>) -> !tokens {
  %scales = graph.broadcast %scale [3] : <f32[s]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.div %0, %scales : !scores
  %2 = graph.softmax %1 axis 3 : !scores
  %3 = graph.matmul "bhqk,bkhd->bqhd" %2, %x : !scores, !tokens -> !tokens
  return %3 : !tokens
}

// CHECK-LABEL: func @nor_does_one_that_scales_a_bias_too
// CHECK-NOT: graph.attention
func.func @nor_does_one_that_scales_a_bias_too(%x: !tokens, %bias: !scores, %scale: !graph.array<f32[4]>) -> !tokens {
  %scales = graph.broadcast %scale [1] : <f32[4]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %1 = graph.add %0, %bias : !scores
  %2 = graph.mul %1, %scales : !scores
  %3 = graph.softmax %2 axis 3 : !scores
  %4 = graph.matmul "bhqk,bkhd->bqhd" %3, %x : !scores, !tokens -> !tokens
  return %4 : !tokens
}

!half = !graph.array<f16[b, s, 4, 8]>

// CHECK-LABEL: func @nor_one_that_float16_may_not_hold
// CHECK-NOT: graph.attention
func.func @nor_one_that_float16_may_not_hold(%x: !half, %v: !tokens, %scale: !graph.array<f32[4]>) -> !tokens {
  %scales = graph.broadcast %scale [1] : <f32[4]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !half, !half -> <f16[b, 4, s, s]>
  %1 = graph.cast %0 : <f16[b, 4, s, s]> -> !scores
  %2 = graph.div %1, %scales : !scores
  %3 = graph.softmax %2 axis 3 : !scores
  %4 = graph.matmul "bhqk,bkhd->bqhd" %3, %v : !scores, !tokens -> !tokens
  return %4 : !tokens
}

// CHECK-LABEL: func @a_gated_product_beside_a_plain_one_is_the_bias
// CHECK: graph.attention %arg0, %arg0, %arg0 bias
func.func @a_gated_product_beside_a_plain_one_is_the_bias(%x: !tokens, %r: !tokens, %gate: !graph.array<f32[4]>) -> !tokens {
  %gates = graph.broadcast %gate [1] : <f32[4]> -> !scores
  %0 = graph.matmul "bqhd,bkhd->bhqk" %r, %r : !tokens, !tokens -> !scores
  %1 = graph.mul %0, %gates : !scores
  %2 = graph.matmul "bqhd,bkhd->bhqk" %x, %x : !tokens, !tokens -> !scores
  %3 = graph.add %1, %2 : !scores
  %4 = graph.softmax %3 axis 3 : !scores
  %5 = graph.matmul "bhqk,bkhd->bqhd" %4, %x : !scores, !tokens -> !tokens
  return %5 : !tokens
}
