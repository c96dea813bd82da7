add_library(HeadwaterRuntime SHARED
  Binder.cpp
  Deadline.cpp
  Device.cpp
  DiskCache.cpp
  Extents.cpp
  Group.cpp
  Placement.cpp
  Session.cpp
  StateStore.cpp
  Tensor.cpp
  VariantRunner.cpp
  Verifier.cpp)
set_target_properties(HeadwaterRuntime PROPERTIES OUTPUT_NAME headwater-runtime)
add_dependencies(HeadwaterRuntime HeadwaterProgramFormat)
target_link_libraries(HeadwaterRuntime
  PUBLIC absl::status_macros absl::statusor fmt::fmt
  PRIVATE absl::crc32c ${CMAKE_DL_LIBS})
set_source_files_properties(Placement.cpp PROPERTIES COMPILE_OPTIONS -O2)

# Devices are loaded at run time, so nothing links to them. Building a program
# that uses the runtime builds them all the same.
add_library(HeadwaterDevices INTERFACE)
target_link_libraries(HeadwaterRuntime INTERFACE
  $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:HeadwaterDevices>)

# headwater_private_copy(<variable> <soname>)
#
# A process such as Python may hold an older libstdc++ already, which the loader
# would then give to the runtime too. So it uses a copy under a private name,
# the one that utils/stage gives it, and so do the devices and their libraries.
find_program(HEADWATER_PATCHELF patchelf REQUIRED)
find_program(HEADWATER_PYTHON python3 REQUIRED)
function(headwater_private_copy variable soname)
  find_file(HEADWATER_PATH_${variable} ${soname} PATH_SUFFIXES lib REQUIRED)
  file(REAL_PATH ${HEADWATER_PATH_${variable}} source)
  cmake_path(GET source PARENT_PATH folder)
  string(REGEX REPLACE "^lib" "libheadwater_" name ${soname})
  set(copy ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${name})
  if(${source} IS_NEWER_THAN ${copy})
    file(COPY_FILE ${source} ${copy})
    execute_process(COMMAND ${HEADWATER_PYTHON}
      ${PROJECT_SOURCE_DIR}/utils/cmake/unshare_symbols.py ${copy}
      COMMAND_ERROR_IS_FATAL ANY)
    foreach(change "--set-soname;${name}" "--set-rpath;$ORIGIN:${folder}"
        "--replace-needed;libstdc++.so.6;libheadwater_stdc++.so.6")
      execute_process(COMMAND ${HEADWATER_PATCHELF} ${change} ${copy}
        COMMAND_ERROR_IS_FATAL ANY)
    endforeach()
  endif()
  set(${variable} ${copy} PARENT_SCOPE)
endfunction()
headwater_private_copy(private_stdcxx libstdc++.so.6)
target_link_libraries(HeadwaterRuntime PRIVATE ${private_stdcxx})

# headwater_device(<name> <source>... [LINK <library>...])
#
# Builds libheadwater-<name>.so, which defines headwaterGetBackend.
function(headwater_device name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "LINK")
  add_library(headwater-${name} MODULE ${ARG_UNPARSED_ARGUMENTS})
  set_target_properties(headwater-${name} PROPERTIES
    CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(headwater-${name} PRIVATE
    ${private_stdcxx} HeadwaterRuntime ${ARG_LINK})
  target_link_options(headwater-${name} PRIVATE -Wl,--no-undefined)
  add_dependencies(HeadwaterDevices headwater-${name})
endfunction()

# headwater_ptx(<source>.cu <user>.cpp [ARCH <gpu>])
#
# Compiles <source>.ptx, which <user>.cpp includes with #embed.
function(headwater_ptx source user)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "ARCH" "")
  set(target --cuda-gpu-arch=sm_80 --cuda-feature=+ptx78)
  if(ARG_ARCH)
    set(target --cuda-gpu-arch=${ARG_ARCH} --cuda-feature=+ptx83)
  endif()
  cmake_path(GET source STEM stem)
  add_custom_command(OUTPUT ${stem}.ptx
    COMMAND ${CMAKE_CXX_COMPILER} -x cuda --cuda-device-only -nocudainc
      -nocudalib ${target} -Wno-unknown-cuda-version -std=c++20 -O2 -Wall
      -I${PROJECT_SOURCE_DIR}/include -MD -MF ${stem}.d
      -S ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${stem}.ptx
    DEPENDS ${source}
    DEPFILE ${stem}.d)
  set_property(SOURCE ${user} APPEND PROPERTY
    OBJECT_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/${stem}.ptx)
  set_source_files_properties(${user} PROPERTIES
    COMPILE_OPTIONS "--embed-dir=${CMAKE_CURRENT_BINARY_DIR};-Wno-c23-extensions")
endfunction()

add_subdirectory(IO)
add_subdirectory(Training)
add_subdirectory(C)
add_subdirectory(Host)
add_subdirectory(Cpu)
add_subdirectory(Emulated)
add_subdirectory(Cuda)
