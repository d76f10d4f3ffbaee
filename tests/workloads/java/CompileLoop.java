// Runs javac with the given arguments repeatedly in one VM, until it is killed.

import java.io.ByteArrayOutputStream;
import javax.tools.ToolProvider;

public class CompileLoop {
    public static void main(String[] args) {
        ByteArrayOutputStream diagnostics = new ByteArrayOutputStream();
        while (ToolProvider.getSystemJavaCompiler().run(null, null, diagnostics, args) == 0) {
            diagnostics.reset();
        }
        System.err.print(diagnostics);
    }
}
