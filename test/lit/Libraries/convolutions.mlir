// RUN: headwater-opt %s --call-convolutions --simplify --call-libraries | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: headwater-opt %s --call-convolutions=gpu=false --simplify --call-libraries=gpu=false | FileCheck %s --check-prefixes=CHECK,CPU

!image = !graph.array<f32[n, 4, 9]>
!kernel = !graph.array<f32[4, 4, 3]>

// CHECK-LABEL: func @only_the_cpu_reads_channels_first_in_place
// GPU-COUNT-2: graph.transpose
// CPU-NEXT:    plan.view %arg0 at <0> strides [36, 1, 9]
// CPU-NEXT:    plan.view %arg1 at <0> strides [12, 1, 3]
// CHECK-NEXT:  plan.convolution "output" {{.*}} -> !graph.array<f32[n, 9, 4]>
// CHECK-NEXT:  graph.transpose
func.func @only_the_cpu_reads_channels_first_in_place(%x: !image, %w: !kernel) -> !image {
  %0 = graph.conv %x, %w strides [1] dilations [1] pads [1] groups 1 : (!image, !kernel) -> !image
  return %0 : !image
}

// CHECK-LABEL: func @only_the_cpu_writes_a_kernel_as_the_weight_lies
// GPU:         plan.convolution "kernel" {{.*}} -> !graph.array<f32[4, 3, 4]>
// CPU:         plan.convolution "kernel" {{.*}} {channelsFirst}
// CPU-NEXT:    return
func.func @only_the_cpu_writes_a_kernel_as_the_weight_lies(%x: !image, %g: !image) -> !kernel {
  %0 = graph.conv_kernel %x, %g strides [1] dilations [1] pads [1] groups 1 : (!image, !image) -> !kernel
  return %0 : !kernel
}

// CHECK-LABEL: func @a_broadcast_is_copied
// CHECK:       %[[COPY:.*]] = graph.broadcast
// CHECK:       plan.convolution "input" %[[COPY]]
func.func @a_broadcast_is_copied(%g: !graph.array<f32[n, 4]>, %w: !kernel) -> !image {
  %0 = graph.broadcast %g [0, 1] : <f32[n, 4]> -> !image
  %1 = graph.conv_transpose %0, %w strides [1] dilations [1] pads [1] groups 1 : (!image, !kernel) -> !image
  return %1 : !image
}

!wide = !graph.array<f64[4, 4, 3]>

// CHECK-LABEL: func @no_library_takes_float64
// CHECK-NEXT:  graph.conv
func.func @no_library_takes_float64(%x: !wide) -> !wide {
  %0 = graph.conv %x, %x strides [1] dilations [1] pads [1] groups 1 : (!wide, !wide) -> !wide
  return %0 : !wide
}

// CHECK-LABEL: func @a_gpu_mirrors_a_depthwise_kernel_unless_there_are_strides
// GPU:         graph.slice %{{.*}} step [{{.*}}-1
// GPU:         plan.convolution "output" {{.*}} pads [2] groups 4
// CPU:         plan.convolution "input" {{.*}} pads [0] groups 4
// CHECK:       plan.convolution "input" {{.*}} strides [2]
func.func @a_gpu_mirrors_a_depthwise_kernel_unless_there_are_strides(%g: !graph.array<f32[n, 4, 7]>, %h: !graph.array<f32[n, 4, 4]>, %w: !graph.array<f32[4, 1, 3]>) -> (!image, !image) {
  %0 = graph.conv_transpose %g, %w strides [1] dilations [1] pads [0] groups 4 : (!graph.array<f32[n, 4, 7]>, !graph.array<f32[4, 1, 3]>) -> !image
  %1 = graph.conv_transpose %h, %w strides [2] dilations [1] pads [0] groups 4 : (!graph.array<f32[n, 4, 4]>, !graph.array<f32[4, 1, 3]>) -> !image
  return %0, %1 : !image, !image
}

// CHECK-LABEL: func @a_gpu_mirrors_a_long_kernel_with_groups
// GPU:         plan.convolution "input" {{.*}} pads [19] groups 2
// CPU:         plan.convolution "output" {{.*}} pads [20] groups 2
!sound = !graph.array<f32[n, 16, 99]>
func.func @a_gpu_mirrors_a_long_kernel_with_groups(%x: !sound, %w: !graph.array<f32[16, 8, 40]>) -> !sound {
  %0 = graph.conv %x, %w strides [1] dilations [1] pads [20] groups 2 : (!sound, !graph.array<f32[16, 8, 40]>) -> !sound
  return %0 : !sound
}
