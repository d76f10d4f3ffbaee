// Calls the functions of gaps/opaque.c, whose library is the argument.
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;

static unsafe class Gaps
{
    static nint library;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Inner() =>
        ((delegate* unmanaged<void>)NativeLibrary.GetExport(library, "spin_opaquely"))();

    [UnmanagedCallersOnly]
    static void CalledBack() => Inner();

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Outer()
    {
        delegate* unmanaged<void> callback = &CalledBack;
        ((delegate* unmanaged<void*, void>)NativeLibrary.GetExport(library, "opaque_call"))(callback);
    }

    static void Main(string[] arguments)
    {
        library = NativeLibrary.Load(arguments[0]);
        Outer();
    }
}
