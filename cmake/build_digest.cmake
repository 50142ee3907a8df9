# A script that writes OUTPUT, the source of buildDigest(), from the files that LIST names, one to a
# line and below ROOT, and from the VERSIONS of the libraries that shape what is compiled.

file(STRINGS ${LIST} files)
set(all "${VERSIONS}")
foreach(name ${files})
  file(SHA256 ${ROOT}/${name} hash)
  string(APPEND all " ${name} ${hash}")
endforeach()
string(SHA256 digest "${all}")
file(WRITE ${OUTPUT} "#include \"engine/support/build_digest.h\"
const char* smalti::internal::engine::buildDigest() { return \"${digest}\"; }
const char* smalti::internal::engine::releaseName() { return \"${RELEASE}\"; }
")
