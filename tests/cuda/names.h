/* Kernels' names, as the counts and the trace print them. */
#pragma once

#include <string>

/* Takes the result, the namespace and all lists of parameters out of a demangled name. */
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
    return name.starts_with("void ") ? name.substr(5) : name;
}
