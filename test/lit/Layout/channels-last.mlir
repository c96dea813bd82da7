// RUN: headwater-opt %s --channels-last --simplify --call-convolutions --simplify | FileCheck %s

!image = !graph.array<f32[n, 8, 6, 6]>
!kernel = !graph.array<f32[8, 8, 3, 3]>

// CHECK-LABEL: func @a_group_norm_and_a_residual_sum_keep_the_layout
// CHECK:       plan.convolution
// CHECK-NOT:   graph.transpose
// CHECK:       graph.normalize %{{.*}} [1, 3], {{.*}} : <f32[n, 36, 2, 4]>
// CHECK-NOT:   graph.transpose
// CHECK:       graph.add {{.*}} : <f32[n, 6, 6, 8]>
// CHECK-NOT:   graph.transpose
// CHECK:       plan.convolution
func.func @a_group_norm_and_a_residual_sum_keep_the_layout(%x: !image, %w: !kernel) -> !image {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.reshape %0 : !image -> <f32[n, 2, 144]>
  %2, %inverse = graph.normalize %1 [2], 1.0e-5 {center} : <f32[n, 2, 144]>, <f32[n, 2]>
  %3 = graph.reshape %2 : <f32[n, 2, 144]> -> !image
  %4 = graph.add %3, %0 : !image
  %5 = graph.conv %4, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  return %5 : !image
}

// CHECK-LABEL: func @slices_repetitions_and_joins_keep_the_layout
// CHECK:       plan.convolution
// CHECK-NEXT:  graph.slice %{{.*}} at [0, 1, 0, 4] step [1, 2, 1, 1]
// CHECK-NEXT:  graph.broadcast %{{.*}} [0, 1, 3, 4] : {{.*}} -> <f32[n, 3, 2, 6, 4]>
// CHECK-NEXT:  graph.reshape
// CHECK-NEXT:  graph.concat {{.*}} axis 3
// CHECK-NEXT:  plan.convolution
func.func @slices_repetitions_and_joins_keep_the_layout(%x: !image, %w: !kernel) -> !image {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.slice %0 at [0, 4, 1, 0] step [1, 1, 2, 1] : !image -> <f32[n, 4, 3, 6]>
  %2 = graph.broadcast %1 [0, 1, 2, 4] : <f32[n, 4, 3, 6]> -> <f32[n, 4, 3, 2, 6]>
  %3 = graph.reshape %2 : <f32[n, 4, 3, 2, 6]> -> <f32[n, 4, 6, 6]>
  %4 = graph.concat %3, %3 axis 1 : !graph.array<f32[n, 4, 6, 6]>, !graph.array<f32[n, 4, 6, 6]> -> !image
  %5 = graph.conv %4, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  return %5 : !image
}

// CHECK-LABEL: func @a_line_across_channels_and_positions_needs_the_models_order
// CHECK:       plan.convolution
// CHECK:       graph.transpose
// CHECK:       graph.cum_sum %{{.*}} axis 1 : <f32[n, 288]>
func.func @a_line_across_channels_and_positions_needs_the_models_order(%x: !image, %w: !kernel) -> !graph.array<f32[n, 288]> {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.reshape %0 : !image -> <f32[n, 288]>
  %2 = graph.cum_sum %1 axis 1 : <f32[n, 288]>
  return %2 : !graph.array<f32[n, 288]>
}

// CHECK-LABEL: func @the_models_own_transposes_are_followed
// CHECK:       plan.convolution
// CHECK-NOT:   graph.transpose
// CHECK:       graph.add {{.*}} : <f32[n, 6, 6, 8]>
// CHECK-NEXT:  plan.convolution
func.func @the_models_own_transposes_are_followed(%x: !image, %w: !kernel) -> !image {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.transpose %0 [0, 2, 3, 1] : !image -> <f32[n, 6, 6, 8]>
  %2 = graph.softmax %1 axis 3 : <f32[n, 6, 6, 8]>
  %3 = graph.transpose %2 [0, 3, 1, 2] : <f32[n, 6, 6, 8]> -> !image
  %4 = graph.exp %3 : !image
  %5 = graph.add %3, %4 : !image
  %6 = graph.conv %5, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  return %6 : !image
}

// CHECK-LABEL: func @tokens_stay_as_the_model_has_them
// CHECK:       plan.convolution
// CHECK-NOT:   graph.transpose
// CHECK:       return
func.func @tokens_stay_as_the_model_has_them(%x: !image, %w: !kernel) -> !graph.array<f32[n, 36, 8]> {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.reshape %0 : !image -> <f32[n, 8, 36]>
  %2 = graph.transpose %1 [0, 2, 1] : <f32[n, 8, 36]> -> <f32[n, 36, 8]>
  %3 = graph.exp %2 : <f32[n, 36, 8]>
  return %3 : !graph.array<f32[n, 36, 8]>
}

// CHECK-LABEL: func @patches_keep_their_channels_last
// CHECK:       plan.convolution
// CHECK-NEXT:  graph.reshape
// CHECK-NEXT:  graph.transpose %{{.*}} [0, 2, 4, 1, 3, 5] : <f32[n, 3, 2, 3, 2, 8]>
// CHECK-NEXT:  graph.reshape
// CHECK-NEXT:  return
func.func @patches_keep_their_channels_last(%x: !image, %w: !kernel) -> !graph.array<f32[n, 4, 9, 8]> {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.reshape %0 : !image -> <f32[24 * n, 2, 3, 2]>
  %2 = graph.transpose %1 [0, 2, 1, 3] : <f32[24 * n, 2, 3, 2]> -> <f32[24 * n, 3, 2, 2]>
  %3 = graph.reshape %2 : <f32[24 * n, 3, 2, 2]> -> <f32[n, 8, 9, 4]>
  %4 = graph.transpose %3 [0, 3, 2, 1] : <f32[n, 8, 9, 4]> -> <f32[n, 4, 9, 8]>
  return %4 : !graph.array<f32[n, 4, 9, 8]>
}

// CHECK-LABEL: func @a_product_of_broadcasts_takes_any_order
// CHECK:       graph.mul {{.*}} : <f32[n, 6, 6, 8]>
// CHECK-NEXT:  graph.add
func.func @a_product_of_broadcasts_takes_any_order(%x: !image, %w: !kernel, %a: !graph.array<f32[n, 8]>, %b: !graph.array<f32[n, 6, 6]>) -> !image {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.broadcast %a [0, 1] : <f32[n, 8]> -> !image
  %2 = graph.broadcast %b [0, 2, 3] : <f32[n, 6, 6]> -> !image
  %3 = graph.mul %1, %2 : !image
  %4 = graph.add %0, %3 : !image
  return %4 : !image
}

!last = !graph.array<f32[n, 6, 6, 8]>
!rounded = !graph.array<bf16[n, 8, 6, 6]>

// CHECK-LABEL: func @a_residual_follows_its_rounded_copy
// CHECK:       graph.add %arg0, %{{.*}} : <f32[n, 6, 6, 8]>
// CHECK-NEXT:  return
func.func @a_residual_follows_its_rounded_copy(%x: !last, %y: !last, %w: !graph.array<bf16[8, 8, 3, 3]>) -> (!rounded, !last) {
  %0 = graph.transpose %x [0, 3, 1, 2] : !last -> !image
  %1 = graph.cast %x : !last -> <bf16[n, 6, 6, 8]>
  %2 = graph.transpose %1 [0, 3, 1, 2] : <bf16[n, 6, 6, 8]> -> !rounded
  %3 = graph.conv %2, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!rounded, !graph.array<bf16[8, 8, 3, 3]>) -> !rounded
  %4 = graph.transpose %y [0, 3, 1, 2] : !last -> !image
  %5 = graph.add %0, %4 : !image
  %6 = graph.transpose %5 [0, 2, 3, 1] : !image -> !last
  return %3, %6 : !rounded, !last
}

// CHECK-LABEL: func @channels_are_shuffled_within_each_pixel
// CHECK:       plan.convolution
// CHECK:       graph.transpose %{{.*}} [0, 1, 2, 4, 3] : <f32[n, 6, 6, 2, 4]>
// CHECK-NOT:   graph.transpose
// CHECK:       graph.add {{.*}} : <f32[n, 6, 6, 8]>
// CHECK-NEXT:  plan.convolution
func.func @channels_are_shuffled_within_each_pixel(%x: !image, %w: !kernel) -> !image {
  %0 = graph.conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  %1 = graph.reshape %0 : !image -> <f32[n, 2, 4, 6, 6]>
  %2 = graph.transpose %1 [0, 2, 1, 3, 4] : <f32[n, 2, 4, 6, 6]> -> <f32[n, 4, 2, 6, 6]>
  %3 = graph.reshape %2 : <f32[n, 4, 2, 6, 6]> -> !image
  %4 = graph.add %3, %0 : !image
  %5 = graph.conv %4, %w strides [1, 1] dilations [1, 1] pads [1, 1] groups 1 : (!image, !kernel) -> !image
  return %5 : !image
}

// CHECK-LABEL: func @a_batch_norm_of_tokens_needs_no_transpose
// CHECK-NOT:   graph.transpose
// CHECK:       graph.reduce sum %arg0 [0, 1]
// CHECK-NOT:   graph.transpose
!tokens = !graph.array<f32[n, 6, 8]>
!channels = !graph.array<f32[n, 8, 6]>
func.func @a_batch_norm_of_tokens_needs_no_transpose(%x: !tokens) -> !tokens {
  %0 = graph.transpose %x [0, 2, 1] : !tokens -> !channels
  %1 = graph.reduce sum %0 [0, 2] : !channels -> <f32[8]>
  %2 = graph.broadcast %1 [1] : <f32[8]> -> !channels
  %3 = graph.sub %0, %2 : !channels
  %4 = graph.transpose %3 [0, 2, 1] : !channels -> !tokens
  return %4 : !tokens
}
