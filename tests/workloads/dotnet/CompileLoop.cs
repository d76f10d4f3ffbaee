// Usage: CompileLoop ITERATIONS COMPILER.dll ARGUMENT...
//
// Calls the compiler's entry point ITERATIONS times in one process.
using System.Reflection;

var main = Assembly.LoadFrom(args[1]).EntryPoint;
for (int i = int.Parse(args[0]); i > 0; i--)
    if (main.Invoke(null, new object[] { args[2..] }) is int status and not 0)
        return status;
return 0;
