import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

// Usage: Leak heap|direct
//
// Leaks 200 MiB of arrays or of direct buffers beside 3 GiB of churn in the Java heap, and prints
// its PID and RssAnon in bytes.
public class Leak {
    static final int MIB = 1 << 20;
    static final List<Object> leaked = new ArrayList<>();
    static volatile byte[] garbage;

    static void leak(boolean isDirect) {
        leaked.add(isDirect ? ByteBuffer.allocateDirect(2 * MIB) : new byte[2 * MIB - 64]);
    }

    static void churn() {
        for (int i = 0; i < 32 * 64; i++) garbage = new byte[MIB / 64];
    }

    public static void main(String[] arguments) throws Exception {
        for (int i = 0; i < 100; i++) {
            churn();
            leak(arguments[0].equals("direct"));
        }
        for (String line : Files.readAllLines(Path.of("/proc/self/status")))
            if (line.startsWith("RssAnon:"))
                System.out.println(ProcessHandle.current().pid() + " "
                        + 1024 * Long.parseLong(line.replaceAll("\\D", "")));
        Runtime.getRuntime().halt(0);
    }
}
