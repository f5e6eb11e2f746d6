/* Kernels' names, as the counts and the trace print them. */
#pragma once

#include <cstring>
#include <string>

/* Takes results of void, namespaces without a name and lists of parameters out of a demangled name. */
inline std::string short_kernel_name(const std::string &demangled)
{
    std::string name;
    int depth = 0;
    for (char each : demangled) {
        depth += each == '(';
        bool starts_name = name.empty() || name.back() == ' ' || name.back() == '<';
        if (depth == 0 && !(each == ':' && starts_name))
            name += each;
        depth -= each == ')';
    }
    for (size_t at; (at = name.find("void ")) != std::string::npos;)
        name.erase(at, strlen("void "));
    for (size_t at; (at = name.find("_INTERNAL_")) != std::string::npos;) /* nvcc's for a file's static functions */
        name.erase(at, name.find("::", at) + strlen("::") - at);
    return name;
}
