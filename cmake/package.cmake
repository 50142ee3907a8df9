# What `cmake --install` puts where. Beside the default there are three components:
#   runtime   the programs and libsmalti, which the default includes
#   bundled   the shared libraries that those need beyond the C and C++ run times, in lib/smalti
#   python    the native module, for the wheel

include(CMakePackageConfigHelpers)

set_target_properties(smalti PROPERTIES INSTALL_RPATH $ORIGIN/smalti)
install(TARGETS smalti EXPORT smalti RUNTIME_DEPENDENCY_SET needed
  LIBRARY COMPONENT runtime NAMELINK_COMPONENT Unspecified)
install(TARGETS smalti-runtime smalti-runtime-static EXPORT smalti)
install(DIRECTORY engine/include/ TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/smalti)
install(EXPORT smalti NAMESPACE smalti:: FILE smalti-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(smalti-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/smalti-config-version.cmake DESTINATION ${package_folder})

if(SMALTI_BUILD_APPS)
  file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(smalti_cli smalti_serve PROPERTIES
    INSTALL_RPATH "$ORIGIN/${libraries};$ORIGIN/${libraries}/smalti")
  install(TARGETS smalti_cli smalti_serve RUNTIME_DEPENDENCY_SET needed COMPONENT runtime)
  install(FILES models/demo/shapes.onnx models/demo/sample.png models/demo/labels.txt
    DESTINATION ${CMAKE_INSTALL_DATADIR}/smalti/demo)
endif()

if(TARGET smalti_python)
  set_target_properties(smalti_python PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS smalti_python DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
endif()

install(RUNTIME_DEPENDENCY_SET needed
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/smalti COMPONENT bundled EXCLUDE_FROM_ALL
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|gcc_s|stdc\\+\\+)\\.so")

# The licences of what is linked in or bundled, where the system has them as Debian does.
foreach(package libboost1.81-dev libcli11-dev libeigen3-dev libfmt-dev libjpeg62-turbo-dev
    libpng-dev libprotobuf-dev libprotozero-dev libre2-dev libwebp-dev libxxhash-dev libzstd-dev llvm-22-dev
    nlohmann-json3-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright RENAME ${package}
    DESTINATION ${CMAKE_INSTALL_DATADIR}/smalti/licences COMPONENT bundled EXCLUDE_FROM_ALL OPTIONAL)
endforeach()
file(GLOB onnx_licences ${SMALTI_ONNX_DIR}-*.dist-info/licenses/*)
install(FILES ${onnx_licences}
  DESTINATION ${CMAKE_INSTALL_DATADIR}/smalti/licences/onnx COMPONENT bundled EXCLUDE_FROM_ALL)
