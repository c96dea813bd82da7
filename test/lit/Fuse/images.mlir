// RUN: headwater-opt %s --fuse | FileCheck %s

!image = !graph.array<f32[n, 1024, 320]>
!each = !graph.array<f32[n, 320]>
!all = !graph.array<f32[320]>

// CHECK-LABEL: func @sums_by_sample_and_over_all_share_one_pass
// CHECK-NEXT:  plan.fusion "row" over [1024 * n, 320](%arg0)
// CHECK:       plan.partial_reduce sum %{{.*}} {axis = 1
// CHECK-NOT:   (%arg0)
func.func @sums_by_sample_and_over_all_share_one_pass(%x: !image) -> (!each, !all) {
  %0 = graph.reduce sum %x [1] : !image -> !each
  %1 = graph.reduce sum %x [0, 1] : !image -> !all
  return %0, %1 : !each, !all
}

// CHECK-LABEL: func @a_small_sample_has_no_parts
// CHECK-NOT:   plan.partial_reduce
func.func @a_small_sample_has_no_parts(%x: !graph.array<f32[n, 16, 320]>) -> !each {
  %0 = graph.reduce sum %x [1] : <f32[n, 16, 320]> -> !each
  return %0 : !each
}

// CHECK-LABEL: func @a_group_is_summed_by_channel_first
// CHECK:       plan.partial_reduce sum {{.*}} -> <f32[n, {{.*}}, 32, 10]>
func.func @a_group_is_summed_by_channel_first(%x: !graph.array<f32[n, 1024, 32, 10]>) -> !graph.array<f32[n, 32]> {
  %0 = graph.reduce sum %x [1, 3] : <f32[n, 1024, 32, 10]> -> <f32[n, 32]>
  return %0 : !graph.array<f32[n, 32]>
}

// CHECK-LABEL: func @a_term_of_each_channel_is_computed_once
// CHECK-NEXT:  %[[TERM:.*]] = plan.fusion "loop"(%arg1, %arg2)
// CHECK:       plan.fusion "loop"(%[[TERM]], %arg0)
func.func @a_term_of_each_channel_is_computed_once(%x: !image, %a: !all, %b: !all) -> !image {
  %0 = graph.mul %a, %b : !all
  %1 = graph.broadcast %0 [2] : !all -> !image
  %2 = graph.add %x, %1 : !image
  return %2 : !image
}

// CHECK-LABEL: func @a_term_of_one_load_is_not_stored
// CHECK-NEXT:  plan.fusion "loop"(%arg1, %arg0)
func.func @a_term_of_one_load_is_not_stored(%x: !image, %a: !all) -> !image {
  %0 = graph.neg %a : !all
  %1 = graph.broadcast %0 [2] : !all -> !image
  %2 = graph.add %x, %1 : !image
  return %2 : !image
}

// CHECK-LABEL: func @a_sum_of_everything_needs_no_transpose
// CHECK-NOT:   graph.transpose
func.func @a_sum_of_everything_needs_no_transpose(%x: !graph.array<f32[320, n]>) -> !graph.array<f32[]> {
  %0 = graph.transpose %x [1, 0] : <f32[320, n]> -> !each
  %1 = graph.mul %0, %0 : !each
  %2 = graph.reduce sum %1 [0, 1] : !each -> <f32[]>
  return %2 : !graph.array<f32[]>
}

// CHECK-LABEL: func @a_sum_of_products_with_another_array_does
// CHECK:       graph.transpose
func.func @a_sum_of_products_with_another_array_does(%x: !graph.array<f32[320, n]>, %y: !each) -> !graph.array<f32[]> {
  %0 = graph.transpose %x [1, 0] : <f32[320, n]> -> !each
  %1 = graph.mul %0, %y : !each
  %2 = graph.reduce sum %1 [0, 1] : !each -> <f32[]>
  return %2 : !graph.array<f32[]>
}

// CHECK-LABEL: func @an_image_of_eight_by_eight_has_parts
// CHECK:       plan.partial_reduce sum %{{.*}} {axis = 1
func.func @an_image_of_eight_by_eight_has_parts(%x: !graph.array<f32[n, 64, 320]>) -> !each {
  %0 = graph.reduce sum %x [1] : <f32[n, 64, 320]> -> !each
  return %0 : !each
}

// CHECK-LABEL: func @tiles_of_columns_fill_the_machine_with_few_parts
// CHECK:       plan.partial_reduce sum {{.*}} -> <f32[22, 3072]>
func.func @tiles_of_columns_fill_the_machine_with_few_parts(%x: !graph.array<f32[8192, 3072]>) -> !graph.array<f32[3072]> {
  %0 = graph.reduce sum %x [0] : <f32[8192, 3072]> -> <f32[3072]>
  return %0 : !graph.array<f32[3072]>
}

// CHECK-LABEL: func @whole_rows_need_a_part_for_each_processor
// CHECK:       plan.partial_reduce sum {{.*}} -> <f32[132, 3072]>
func.func @whole_rows_need_a_part_for_each_processor(%x: !graph.array<f32[8192, 3072]>) -> (!graph.array<f32[3072]>, !graph.array<f32[8192]>) {
  %0 = graph.reduce sum %x [0] : <f32[8192, 3072]> -> <f32[3072]>
  %1 = graph.reduce sum %x [1] : <f32[8192, 3072]> -> <f32[8192]>
  return %0, %1 : !graph.array<f32[3072]>, !graph.array<f32[8192]>
}

// CHECK-LABEL: func @blocks_share_the_sum_of_a_whole_image
// CHECK:       plan.partial_reduce sum %{{.*}} {axis = 1
func.func @blocks_share_the_sum_of_a_whole_image(%x: !image) -> !graph.array<f32[n]> {
  %0 = graph.reduce sum %x [1, 2] : !image -> <f32[n]>
  return %0 : !graph.array<f32[n]>
}

// CHECK-LABEL: func @but_not_that_of_each_of_many
// CHECK-NOT:   plan.partial_reduce
func.func @but_not_that_of_each_of_many(%x: !graph.array<f32[n, 8, 1024, 320]>) -> !graph.array<f32[n, 8]> {
  %0 = graph.reduce sum %x [2, 3] : <f32[n, 8, 1024, 320]> -> <f32[n, 8]>
  return %0 : !graph.array<f32[n, 8]>
}
