// RUN: headwater-opt %s --mix-precision | FileCheck %s
// RUN: headwater-opt %s --mix-precision=type=f16 | FileCheck %s --check-prefix=F16
// RUN: not headwater-opt %s --mix-precision=type=f8 2>&1 | FileCheck %s --check-prefix=ERROR

// F16: graph.matmul {{.*}} -> <f16[n, 8]>
// ERROR: cannot mix float32 with 'f8': choose bf16 or f16

!x = !graph.array<f32[n, 8]>
!w = !graph.array<f32[8, 8]>
!bias = !graph.array<f32[8]>
!image = !graph.array<f32[n, 2, 4]>
!kernel = !graph.array<f32[2, 2, 1]>

// CHECK-LABEL: func @a_bias_is_narrow_and_a_residual_is_not
// CHECK: %[[PRODUCT:.*]] = graph.matmul {{.*}} -> <bf16[n, 8]>
// CHECK: graph.cast %arg2 : <f32[8]> -> <bf16[8]>
// CHECK: %[[SUM:.*]] = graph.add %[[PRODUCT]], {{.*}} : <bf16[n, 8]>
// CHECK-NEXT: %[[WIDE:.*]] = graph.cast %[[SUM]]
// CHECK-NEXT: graph.add %[[WIDE]], %arg0 : <f32[n, 8]>
func.func @a_bias_is_narrow_and_a_residual_is_not(%x: !x, %w: !w {graph.role = "parameter"}, %b: !bias {graph.role = "parameter"}) -> !x {
  %0 = graph.matmul "nk,kc->nc" %x, %w : !x, !w -> !x
  %1 = graph.broadcast %b [1] : !bias -> !x
  %2 = graph.add %0, %1 : !x
  %3 = graph.add %2, %x : !x
  return %3 : !x
}

// CHECK-LABEL: func @a_layer_scale_widens_a_narrow_residual_stream
// CHECK: graph.mul {{.*}} : <f32[n, 8]>
// CHECK-NEXT: graph.add {{.*}} : <f32[n, 8]>
func.func @a_layer_scale_widens_a_narrow_residual_stream(%x: !x, %w: !w {graph.role = "parameter"}, %scale: !bias {graph.role = "parameter"}) -> !x {
  %0 = graph.matmul "nk,kc->nc" %x, %w : !x, !w -> !x
  %1 = graph.matmul "nk,kc->nc" %0, %w : !x, !w -> !x
  %2 = graph.broadcast %scale [1] : !bias -> !x
  %3 = graph.mul %1, %2 : !x
  %4 = graph.add %0, %3 : !x
  return %4 : !x
}

// CHECK-LABEL: func @views_between_products_are_narrow_and_a_weight_is_cast_once
// CHECK-NEXT: graph.cast %arg0
// CHECK-NEXT: %[[W:.*]] = graph.cast %arg1
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.slice {{.*}} -> <bf16[n, 4]>
// CHECK-NEXT: graph.slice %[[W]]
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.cast
// CHECK-NEXT: graph.softmax {{.*}} : <f32[n, 8]>
func.func @views_between_products_are_narrow_and_a_weight_is_cast_once(%x: !x, %w: !w {graph.role = "buffer"}) -> !x {
  %0 = graph.matmul "nk,kc->nc" %x, %w : !x, !w -> !x
  %1 = graph.slice %0 at [0, 4] step [1, 1] : !x -> <f32[n, 4]>
  %2 = graph.slice %w at [0, 0] step [1, 1] : !w -> <f32[4, 8]>
  %3 = graph.matmul "nk,kc->nc" %1, %2 : <f32[n, 4]>, <f32[4, 8]> -> !x
  %4 = graph.softmax %3 axis 1 : !x
  return %4 : !x
}

// CHECK-LABEL: func @a_convolutional_residual_stream_is_narrow
// CHECK: graph.normalize {{.*}} : <f32[n, 2, 4]>
// CHECK: graph.add {{.*}} : <bf16[n, 2, 4]>
// CHECK-NEXT: graph.relu {{.*}} : <bf16[n, 2, 4]>
func.func @a_convolutional_residual_stream_is_narrow(%x: !image, %w: !kernel {graph.role = "parameter"}) -> !image {
  %0 = graph.conv %x, %w strides [1] dilations [1] pads [0] groups 1 : (!image, !kernel) -> !image
  %1:2 = graph.normalize %0 [0, 2], 1.0e-5 {center} : !image, <f32[2]>
  %2 = graph.add %0, %1#0 : !image
  %3 = graph.relu %2 : !image
  return %3 : !image
}

// CHECK-LABEL: func @angles_and_products_without_weights_stay_wide
// CHECK-NOT: bf16
func.func @angles_and_products_without_weights_stay_wide(%x: !x, %position: !graph.array<f32[n, 1]>, %frequency: !graph.array<f32[1, 8]> {graph.role = "buffer"}) -> (!x, !w) {
  %0 = graph.matmul "nk,kc->nc" %position, %frequency : <f32[n, 1]>, <f32[1, 8]> -> !x
  %1 = graph.matmul "na,nb->ab" %x, %x : !x, !x -> !w
  return %0, %1 : !x, !w
}

// CHECK-LABEL: func @a_pool_takes_narrow_taps
// CHECK: graph.pad {{.*}} -> <bf16[n, 2, 5]>
// CHECK: graph.where {{.*}} : <bf16[n, 2, 4]>
func.func @a_pool_takes_narrow_taps(%x: !image, %w: !kernel {graph.role = "parameter"}) -> !image {
  %0 = graph.conv %x, %w strides [1] dilations [1] pads [0] groups 1 : (!image, !kernel) -> !image
  %1 = graph.tanh %0 : !image
  %least = graph.constant dense<0xFF800000> : tensor<f32>
  %2 = graph.pad %1, %least at [0, 0, 1] step [1, 1, 1] : !image, <f32[]> -> <f32[n, 2, 5]>
  %3 = graph.slice %2 at [0, 0, 0] step [1, 1, 1] : <f32[n, 2, 5]> -> !image
  %4 = graph.slice %2 at [0, 0, 1] step [1, 1, 1] : <f32[n, 2, 5]> -> !image
  %5 = graph.less %3, %4 : !image
  %zero = graph.constant dense<0.0> : tensor<f32>
  %zeros = graph.broadcast %zero [] : <f32[]> -> !image
  %6 = graph.where %5, %4, %zeros : !image
  return %6 : !image
}
