# Defines castiron::castiron (the shared library), castiron::static and castiron::caster (only the header).
if(TARGET castiron::castiron)
  return()
endif()
get_filename_component(_castiron_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(castiron::castiron SHARED IMPORTED)
set_target_properties(castiron::castiron PROPERTIES
  IMPORTED_LOCATION "${_castiron_prefix}/lib/libcastiron.so.@VERSION@"
  IMPORTED_SONAME "libcastiron.so.@SERIES@")

add_library(castiron::static STATIC IMPORTED)
set_target_properties(castiron::static PROPERTIES IMPORTED_LOCATION "${_castiron_prefix}/lib/libcastiron.a")
target_link_libraries(castiron::static INTERFACE @SYSTEM_LIBRARIES@)

add_library(castiron::caster INTERFACE IMPORTED)
set_target_properties(castiron::caster PROPERTIES INTERFACE_COMPILE_FEATURES cxx_std_17)

set_target_properties(castiron::castiron castiron::static castiron::caster PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_castiron_prefix}/include")
unset(_castiron_prefix)
